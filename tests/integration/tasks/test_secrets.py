"""Secrets reach no event, log, error, model request or plain database column."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tests.support.services import TOKEN
from tests.support.stack import DONE, MODEL_KEY, another_agent, bash, call, workspace
from workcell._server.masking import Masker, StreamMasker
from workcell.agent import v1 as pb

MARKED = "marked-ßecret-value"
SET_UP = "set-up-secret-value"


def database_bytes(stack):
    return b"".join(path.read_bytes() for path in stack.agent.data_dir.glob("workcell.sqlite*"))


async def test_no_secret_is_shown_sent_or_stored_in_the_clear(stack, tmp_path):
    secrets = [MARKED, SET_UP, MODEL_KEY, TOKEN]
    async with another_agent(stack, tmp_path, WORKCELL_LOG_LEVEL="debug") as other:
        goal = other.script(
            [
                call("read_file", path="config"),
                bash("head -c 9 config; sleep 0.1; tail -c +10 config; cat /tmp/left; echo $PLAIN"),
                bash("seq 20000 | sed s/.*/$PLAIN/; cp config copy; touch $PLAIN.txt"),
                call("edit_file", path="config", old_string="marked-", new_string="marked-!"),
                {"text": f"I saw {MARKED}.", **call("ask")},
                DONE,
            ]
        )
        task = other.submit(
            pb.RunTaskRequest(
                goal=f"{goal} Use {MARKED}.",
                context=f"The keys are {MODEL_KEY} and {TOKEN}.",
                workspace=workspace({"config": f"{MARKED}\n"}),
                sandbox={"env": {"PLAIN": MARKED}},
                setup=[f'echo "$S" | tee /tmp/left # {MARKED}'],
                setup_secrets={"S": SET_UP},
                secrets=[MARKED],
                labels={"note": MARKED},
                client_tools=[pb.ClientTool(name="ask", description=MARKED)],
            )
        )
        needed = await task.until("input_needed")
        await other.rpc("SendMessage", task_id=task.id, text=f"Also {SET_UP}.")
        await task.answer(needed, output=f"It is {MARKED}.")
        patch = (await task.finish()).assert_succeeded().result.patch
        follow_up = await other.run([bash("cat copy"), DONE], continue_task_id=task.id)
        listed = await other.rpc("ListTasks")

        assert f"+{MARKED}\n".encode() in await other.artifact(patch.artifact_id)

    events = [*task.events, *follow_up.events, listed]
    places = {
        "events": b"".join(event.SerializeToString() for event in events),
        "live output": "".join(piece.text for piece in task.of("tool_output")).encode(),
        "requests": json.dumps(
            stack.model.requests_for(goal) + follow_up.requests, ensure_ascii=False
        ).encode(),
        "log": other.agent.log().encode(),
        "database": database_bytes(other),
    }
    assert all(places.values()) and b"I saw [secret]." in places["database"]
    leaks = [(place, s) for place, data in places.items() for s in secrets if s.encode() in data]
    assert leaks == []
    assert task.result.trace[1].output == "[secret]\n[secret]\n[secret]"


@given(st.lists(st.text("ab\n", min_size=2, max_size=5), max_size=3), st.lists(st.text("ab\nc")))
def test_masking_a_stream_hides_every_secret_wherever_it_is_cut(secrets, pieces):
    masker = Masker(secrets)
    stream = StreamMasker(masker)

    masked = "".join(map(stream.feed, pieces)) + stream.flush()

    assert masked == masker.text("".join(pieces))
