"""Governance notes."""

import uuid

from tests.integration.tools.support import holding_back, results, sql
from tests.support.services import eventually
from tests.support.stack import DONE, another_agent, call, refusal, together


def note(proposal, text):
    return call("governance_note", proposal_id=proposal, note=text)


async def pages(stack, proposal, **fields):
    found = [await stack.rpc("ListNotes", proposal_id=proposal, **fields)]
    while token := found[-1].next_page_token:
        found.append(await stack.rpc("ListNotes", proposal_id=proposal, page_token=token, **fields))
    return [list(page.notes) for page in found]


async def test_notes_are_listed_in_order_and_outlive_their_task(stack):
    proposal = uuid.uuid4().int % 10**12  # models send a number as a number
    turn = together(*(note(proposal, text) for text in ["b", "a", "a", "it's; -- ü", " "]))
    task = await stack.run([turn, note("other", "c"), DONE], tools=["governance_note"])
    await stack.rpc("DeleteTask", task_id=task.id)

    assert "is empty" in task.of("tool_result")[4].error
    assert await pages(stack, str(proposal), page_size=3) == [["b", "a", "a"], ["it's; -- ü"]]
    assert await pages(stack, "nobody's proposal") == [[]]
    assert "page_token" in (await refusal(pages(stack, "p", page_token="x"))).message


async def test_long_notes_are_paged_to_fit_a_reply(stack):
    proposal, text = uuid.uuid4().hex, "😀" * 20_000
    await results(stack, together(*[note(proposal, text)] * 14) | {"usage": {"cost": 0}})

    assert await pages(stack, proposal) == [[text] * 10, [text] * 4]


async def test_a_crash_between_a_note_and_its_result_adds_it_once(stack, tmp_path):
    async with another_agent(stack, tmp_path) as own:
        with holding_back(own, "tool_result"):
            task = own.start([note("7", "Quorum reached."), DONE], tools=["governance_note"])
            await task.until("tool_call")
            await eventually(lambda: sql(own, "SELECT * FROM notes"))
            await own.agent.kill()
        await own.agent.start()
        task.reconnect()
        await task.finish()

        assert "is added" in task.assert_succeeded().of("tool_result")[0].output
        assert await pages(own, "7") == [["Quorum reached."]]
        sql(own, "UPDATE notes SET tenant = 'another'")
        assert await pages(own, "7") == [[]]
