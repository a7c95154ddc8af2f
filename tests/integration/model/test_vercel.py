"""The client on Vercel's AI SDK. It needs Python 3.12, so `make test-vercel` runs these."""

import json

import pytest

from agent_service.model.protocol import ContextOverflowError, Image, UserMessage
from tests.integration.model.support import (
    FALLBACK,
    OK,
    PRIMARY,
    SMALL,
    answered,
    ask,
    asked,
    assert_withdrawn_at_the_last_byte,
)

pytestmark = pytest.mark.slow
CALLS = [{"name": "bash", "arguments": {"command": f"echo {n} " * 9}} for n in range(2)]


@pytest.fixture
async def models(connect):
    return await connect(model_client="vercel", model_stall_seconds=2, model_first_event_seconds=60)


async def test_a_conversation_with_tools_and_an_image(server, models):
    turn = {"text": "Two calls follow this.", "reasoning": "hm", "tool_calls": CALLS}
    server.script("", [{**turn, "usage": {"prompt_tokens": 9, "cost": 0.5}}, OK])
    first = await ask(models, session_id="task", temperature=0.5)
    assert first.shown == first.text == turn["text"]
    assert [call.arguments for call in first.calls] == [call["arguments"] for call in CALLS]
    assert (first.usage.prompt_tokens, first.usage.cost_usd) == (9, 0.5)
    assert (server.requests[0]["session_id"], server.requests[0]["temperature"]) == ("task", 0.5)
    picture = UserMessage("look", (Image("image/png", b"png"),))
    assert (await ask(models, *answered(first.message), picture)).text == "ok"
    assert "data:image/png;base64,cG5n" in json.dumps(server.requests[1])
    assert not server.refusals


@pytest.mark.parametrize(
    ("fault", "tries"),
    [
        *((fault, 3) for fault in (503, "reset", "eof", "error", "empty")),
        ({"kind": "raw", "body": "data: nonsense\n\n"}, 3),
        *((fault, 1) for fault in (404, "stall", {"status": 429, "retry_after": 60})),
    ],
)
async def test_it_fails_over_like_the_built_in_client(server, models, fault, tries):
    server.script("", [OK])
    server.set_outage(PRIMARY, fault)
    assert (await ask(models)).shown == "ok"
    assert asked(server) == [PRIMARY] * tries + [FALLBACK]


async def test_an_overflow(models):
    with pytest.raises(ContextOverflowError):
        await ask(models, UserMessage("x" * 99_999), model=SMALL)


async def test_a_call_can_be_withdrawn_until_its_last_byte(connect):
    await assert_withdrawn_at_the_last_byte(connect, model_client="vercel")
