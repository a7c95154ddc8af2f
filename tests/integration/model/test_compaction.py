from dataclasses import replace
from unittest.mock import AsyncMock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agent_service.model.compaction import apply_compaction, compact
from agent_service.model.protocol import (
    AssistantMessage,
    ContextOverflowError,
    Image,
    ModelError,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from agent_service.model.tokens import estimate_request
from tests.integration.model.support import (
    FALLBACK,
    GOAL,
    OK,
    PRIMARY,
    SMALL,
    Outcome,
    histories,
    request,
)
from workcell.testing import is_summary_request

long_texts = st.builds(str.__mul__, st.text(max_size=4), st.sampled_from([1, 300, 20_000]))


def steps(count, size):
    return [
        message
        for n in range(count)
        for message in (
            AssistantMessage(PRIMARY, "", (ToolCall(f"c{n}", "bash", {"n": n}),)),
            ToolMessage(f"c{n}", f"start{n} " + "x" * size + f" end{n}"),
        )
    ]


async def compacted(models, asking, limit=None):
    result = await compact(models, asking, limit or await models.input_limit(asking), AsyncMock())
    messages = apply_compaction(asking.messages, result.summary, result.replaced, GOAL.text)
    return replace(asking, messages=messages), result


async def answer(models, asking):
    return Outcome([event async for event in models.stream(asking)])


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(histories(long_texts, max_turns=8).filter(lambda history: len(history) > 1))
async def test_compaction_leaves_a_valid_history_that_fits(server, models, history):
    asking = request(*history[1:], model=SMALL, fallback="")
    after, _ = await compacted(models, asking)
    assert not server.refusals
    assert estimate_request(after) < await models.input_limit(asking) * 0.75
    assert after.messages[0].text.startswith(GOAL.text)
    turns = [message for message in after.messages if isinstance(message, AssistantMessage)]
    results = [message.call_id for message in after.messages if isinstance(message, ToolMessage)]
    assert results == [call.id for turn in turns for call in turn.calls]
    assert not any(turn.private for turn in turns)


async def test_recent_turns_stay_word_for_word(server, models):
    asking = request(*steps(40, 1000), model=SMALL)
    after, result = await compacted(models, asking)
    assert after.messages[-10:] == asking.messages[-10:]
    assert result.usage.cost_usd > 0
    assert all(map(is_summary_request, server.requests))


async def test_a_result_that_is_too_big_alone_is_quoted_in_part(server, models):
    server.script("", [{}, {}, OK])
    after, _ = await compacted(models, request(*steps(2, 200_000), model=SMALL, fallback=""))
    [opening] = after.messages
    assert "start1 xxx" in opening.text and "xxx end1" in opening.text
    assert (await answer(models, after)).text == "ok"


async def test_a_long_goal_and_its_image_stay_and_leave_room(models):
    goal = UserMessage("g" * 22_000, (Image("image/png", b"png"),))
    asking = replace(request(model=SMALL), messages=[goal, *steps(20, 1000)])
    result = await compact(models, asking, 12_000, AsyncMock())
    messages = apply_compaction(asking.messages, result.summary, result.replaced, goal.text)
    assert messages[0].images == goal.images
    assert estimate_request(replace(asking, messages=messages)) < 10_000


async def test_the_goal_alone_is_never_summarised(models):
    assert await compact(models, request(), 100, AsyncMock()) is None


@pytest.mark.parametrize("fault", [503, 404])
async def test_the_fallbacks_smaller_window(server, models, fault):
    server.script(GOAL.text, [{}] * 200 + [OK])
    server.set_outage(PRIMARY, fault)
    asking = request(*steps(200, 4000), fallback=SMALL, session_id="task")
    with pytest.raises(ContextOverflowError) as caught:
        await answer(models, asking)
    assert (caught.value.window, await models.input_limit(asking)) == (16_384, 12_288)
    assert PRIMARY in caught.value.message and SMALL in caught.value.message
    after, _ = await compacted(models, asking)
    assert (await answer(models, after)).text == "ok"
    assert not server.refusals


async def test_a_summary_that_overflows_is_asked_for_in_smaller_parts(server, models):
    server.script("", [{}] * 100 + [OK])
    after, _ = await compacted(models, request(*steps(100, 4000), model=SMALL), limit=1_000_000)
    assert len(server.refusals) == 1
    after, _ = await compacted(models, after)
    assert (await answer(models, after)).text == "ok"


async def test_a_failed_summary_reports_what_it_cost(server, models):
    for model in (PRIMARY, FALLBACK):
        server.set_outage(model, {"kind": "error", "usage": {"cost": 1}})
    heard = AsyncMock()
    with pytest.raises(ModelError) as caught:
        await compact(models, request(*steps(3, 100)), 10_000, heard)
    failures = [*(each.args[0] for each in heard.await_args_list), caught.value]
    assert [(each.model, each.usage.cost_usd) for each in failures] == [
        (body["model"], 1) for body in server.requests
    ]


async def test_a_small_cap_on_replies_cuts_no_summary(server, models):
    await compacted(models, request(*steps(3, 100), max_tokens=200))
    assert server.requests[0]["max_tokens"] == 4000
