"""Twenty-five ways in which real providers have broken other agents, each over real HTTP."""

import asyncio
import json
import re

import pytest

from agent_service.model.compaction import apply_compaction
from agent_service.model.incoming import CUT_OFF
from agent_service.model.protocol import (
    AssistantMessage,
    ContextOverflowError,
    ModelError,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from tests.integration.model.support import (
    FALLBACK,
    GOAL,
    OK,
    PRIMARY,
    Outcome,
    always,
    answered,
    ask,
    asked,
    chunk,
    fragment,
    raw,
    request,
    sse,
)

LS = {"name": "bash", "arguments": {"command": "ls"}}
USAGE = {"prompt_tokens": 7, "completion_tokens": 2, "cost": 0.25}
CALLED = chunk("tool_calls")


def calls_of(outcome):
    return [(call.name, call.arguments) for call in outcome.calls]


def replayed(server, role="assistant"):
    return [message for message in server.requests[-1]["messages"] if message["role"] == role]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_01_unicode_separators_split_no_line(server, models, newline):
    text = "a\u2028b\u2029c\x85d\U0001f600"

    async def byte_by_byte(exchange):
        exchange.start(200, "text/event-stream")
        for byte in sse(chunk("stop", content=text)).replace("\n", newline).encode():
            await exchange.send(bytes([byte]))
        await exchange.send(b"", last=True)

    server.routes["POST /chat/completions"] = byte_by_byte
    outcome = await ask(models)
    assert (outcome.text, outcome.retries) == (text, [])


async def test_02_keep_alives_hide_no_stall(server, connect):
    stall = {"kind": "stall", "after_events": 3, "model": PRIMARY}
    server.script("", [always(stall, tool_calls=[LS], text="")])
    outcome = await ask(await connect(model_quiet_seconds=0.5, model_first_event_seconds=60))
    assert asked(server) == [PRIMARY, FALLBACK]
    assert "no output for 0.5 s" in outcome.retries[0].reason
    assert calls_of(outcome) == [("bash", {"command": "ls"})]


async def test_02_an_endless_reply_meets_a_deadline(server, connect):
    server.script("", [{"text": "x" * 3000, "stream_seconds": 60}])
    with pytest.raises(ModelError, match=r"took over 0\.1 s") as caught:
        await ask(await connect(model_call_seconds=0.1), fallback="")
    assert caught.value.reason == "MODEL_STALLED"


async def test_03_an_early_close_is_no_success(server, models):
    whole_call = fragment("bash", '{"command": "rm"}', id="a", index=0)
    server.script("", [raw(sse(chunk(content="half"), whole_call, end=""))])
    outcome = await ask(models)
    assert (outcome.shown, outcome.calls, len(outcome.retries)) == ("ok", (), 1)


async def test_03_an_open_socket_after_done_is_not_waited_for(server, models):
    async def linger(exchange):
        exchange.start(200, "text/event-stream")
        await exchange.send(sse(chunk(content="all")).encode())
        await exchange.reader.read()

    server.routes["POST /chat/completions"] = linger
    outcome = await ask(models)
    assert (outcome.text, outcome.retries) == ("all", [])


@pytest.mark.parametrize(
    "failure",
    [
        {"choices": [], "error": {"code": 502, "message": "upstream"}},
        {"choices": [], "error": {"code": "server_error", "message": "upstream"}},
        {"choices": [{"error": {"code": 503}}]},
        {"error": "upstream"},
        chunk("error"),
    ],
)
async def test_04_an_error_inside_a_200_stream(server, models, failure):
    server.script("", [raw(sse(chunk(content="half"), failure))])
    outcome = await ask(models)
    assert (outcome.shown, outcome.text, asked(server)) == ("ok", "ok", [PRIMARY] * 2)


async def test_04_the_inner_code_decides(server, models):
    server.script("", [raw(sse({"error": {"code": 403, "message": "flagged"}}))])
    with pytest.raises(ModelError, match="flagged") as caught:
        await ask(models)
    assert (caught.value.reason, asked(server)) == ("MODEL_REFUSED", [PRIMARY])


@pytest.mark.parametrize(
    "body",
    [
        *("{}", '{"choices": null}', '{"error": {"message": "x"}}', "{broken", "<html>", ""),
        *(sse([1]), sse({"choices": "x"}), sse(chunk(content=5)), sse(chunk(tool_calls=[1]))),
    ],
)
async def test_05_a_200_with_no_reply_in_it(server, models, body):
    server.script("", [raw(body)])
    outcome = await ask(models)
    assert (outcome.text, len(outcome.retries)) == ("ok", 1)


async def test_05_a_reply_that_was_not_streamed(server, models):
    whole = {"choices": [{"message": {"content": "whole"}, "finish_reason": "stop"}]}
    server.script("", [raw(json.dumps(whole))])
    assert (await ask(models)).shown == "whole"


async def test_06_empty_choices_and_null_deltas(server, models):
    nothing = [{"choices": []}, {"choices": [{"delta": None}]}, {}, chunk(content=None)]
    body = sse(*nothing, chunk("stop", content="hi"), {"choices": [], "usage": USAGE})
    server.script("", [raw(body)])
    outcome = await ask(models)
    assert (outcome.text, outcome.usage) == ("hi", Usage(7, 2, 0, 0.25))


async def test_07_the_finish_reason_comes_twice(server, models):
    body = sse(fragment("bash", "{}", id="a", index=0), CALLED, CALLED | {"usage": USAGE})
    server.script("", [raw(body)])
    outcome = await ask(models)
    assert (calls_of(outcome), outcome.usage.cost_usd) == ([("bash", {})], 0.25)


async def test_08_fragments_with_no_index(server, models):
    signed = {"google": {"thought_signature": "s"}}
    first = fragment("bash", '{"n":', id="a", extra_content=signed)
    body = sse(first, fragment(None, "1}"), fragment("bash", '{"n":2}', id="b"), CALLED)
    server.script("", [raw(body), OK])
    outcome = await ask(models)
    assert calls_of(outcome) == [("bash", {"n": 1}), ("bash", {"n": 2})]
    await ask(models, *answered(outcome.message))
    assert replayed(server)[0]["tool_calls"][0]["extra_content"] == signed
    await ask(models, *answered(outcome.message), model=FALLBACK)
    assert "extra_content" not in replayed(server)[0]["tool_calls"][0]


async def test_08_interleaved_fragments(server, models):
    body = sse(
        *(fragment("bash", '{"n":', id=f"c{n}", index=n) for n in (0, 1)),
        *(fragment(None, f"{n}}}", index=n) for n in (0, 1)),
        CALLED,
    )
    server.script("", [raw(body)])
    assert calls_of(await ask(models)) == [("bash", {"n": 0}), ("bash", {"n": 1})]


async def test_09_one_index_and_missing_ids(server, models):
    body = sse(
        *(fragment("bash", f'{{"n":{n}}}', index=0) for n in (1, 1)),
        fragment("bash", '{"n":', index=0),
        fragment("", "3}", index=0, id=" "),
        CALLED,
    )
    server.script("", [raw(body)])
    outcome = await ask(models)
    assert [call.arguments["n"] for call in outcome.calls] == [1, 1, 3]
    assert len({call.id for call in outcome.calls} - {""}) == 3


async def test_09_the_name_and_id_on_every_fragment(server, models):
    pieces = ['{"a":{}', ',"b":1', "}", ""]
    body = sse(*(fragment("bash", piece, index=0, id="a") for piece in pieces), CALLED)
    server.script("", [raw(body)])
    assert calls_of(await ask(models)) == [("bash", {"a": {}, "b": 1})]


async def test_10_empty_arguments(server, models):
    server.script("", [{"tool_calls": [{"name": "bash", "arguments": ""}]}, OK])
    outcome = await ask(models)
    assert (outcome.calls[0].arguments, outcome.calls[0].problem) == ({}, "")
    await ask(models, *answered(outcome.message))
    assert replayed(server)[0]["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize("arguments", ['{"command": "rm -rf /tm', ""])
@pytest.mark.parametrize(
    "sign", [{"finish_reason": "length"}, {"usage": {"completion_tokens": 64}}]
)
async def test_11_arguments_cut_off_by_the_cap(server, models, sign, arguments):
    server.script("", [{"tool_calls": [LS, {"name": "bash", "arguments": arguments}], **sign}])
    whole, cut = (await ask(models, max_tokens=64)).calls
    assert (whole.problem, cut.problem, cut.arguments) == ("", CUT_OFF, {})


@pytest.mark.parametrize(
    "ending",
    [
        {"finish_reason": "length"},
        {"finish_reason": "tool_calls", "native_finish_reason": "length"},
    ],
)
async def test_11_a_cut_call_that_the_server_closed(server, models, ending):
    closed = fragment("bash", '{"command": "rm -rf /tm"}', id="a", index=0)
    server.script("", [raw(sse(closed, {"choices": [ending]}, CALLED))])
    assert [call.problem for call in (await ask(models)).calls] == [CUT_OFF]


@pytest.mark.parametrize(
    "arguments",
    [
        "{'a': 1}",
        "[1]",
        '{"a": NaN}',
        '{"a": 1e999}',
        '{"a": "\\ud800"}',
        '{"a":' * 40 + "1" + "}" * 40,
    ],
)
async def test_12_invalid_arguments_poison_no_history(server, models, arguments):
    server.script("", [{"tool_calls": [{"name": "bash", "arguments": arguments}]}, OK])
    outcome = await ask(models)
    assert "not valid JSON" in outcome.calls[0].problem
    await ask(models, *answered(outcome.message))
    assert replayed(server)[0]["tool_calls"][0]["function"]["arguments"] == "{}"


async def test_13_stop_with_tool_calls(server, models):
    server.script("", [{"tool_calls": [LS], "finish_reason": "stop"}])
    assert calls_of(await ask(models)) == [("bash", {"command": "ls"})]


async def test_14_orphaned_and_missing_results(server, models):
    server.script("", [OK, OK])
    turn = AssistantMessage(PRIMARY, "", (ToolCall("a", "bash", {}), ToolCall("b", "bash", {})))
    await ask(models, ToolMessage("gone", "x"), turn, UserMessage("wait"), ToolMessage("b", "B"))
    assert not server.refusals
    results = {each["tool_call_id"]: each["content"] for each in replayed(server, "tool")}
    assert results == {"a": "This call was interrupted, and its outcome is unknown.", "b": "B"}


async def test_15_reused_ids(server, models):
    same = {**LS, "id": "call_0"}
    other = {"name": "bash", "arguments": {"command": "pwd"}, "id": "call_0"}
    server.script("", [{"tool_calls": [same, same, other]}, {"tool_calls": [same]}, OK])
    first = await ask(models)
    assert [call.arguments["command"] for call in first.calls] == ["ls", "pwd"]
    second = await ask(models, *answered(first.message))
    assert len({call.id for call in first.calls + second.calls}) == 3
    await ask(models, *answered(first.message), *answered(second.message))
    assert not server.refusals


@pytest.mark.parametrize("call_id", ["functions.read:0", "x" * 43, "call_abc"])
async def test_16_ids_are_remapped_for_another_model(server, models, call_id):
    server.script("", [OK, OK])
    history = answered(AssistantMessage("kimi", "", (ToolCall(call_id, "bash", {}),)))
    await ask(models, *history)
    await ask(models, *history)
    assert re.fullmatch("[a-zA-Z0-9]{9}", replayed(server, "tool")[0]["tool_call_id"])
    assert server.requests[0] == server.requests[1]


@pytest.mark.parametrize("name", ["a.b", "$x", "", "n" * 65, "1st"])
async def test_17_an_invented_name_is_replayed_safely(server, models, name):
    server.script("", [{"tool_calls": [{"name": name}]}, OK])
    outcome = await ask(models)
    assert outcome.calls[0].name == name
    await ask(models, *answered(outcome.message))
    assert not server.refusals


async def test_18_reasoning_fragments_become_one_signed_entry(server, models):
    thought = "a thought that comes in several fragments"
    server.script("", [{"reasoning": thought, "tool_calls": [LS]}, OK])
    outcome = await ask(models)
    await ask(models, *answered(outcome.message))
    [entry] = replayed(server)[0]["reasoning_details"]
    assert (entry["text"], outcome.shown, list(server.refusals)) == (thought, "", [])


async def test_18_unsigned_reasoning_is_dropped_and_encrypted_kept(server, models):
    unsigned = {"type": "reasoning.text", "format": "anthropic-claude-v1", "text": "hm"}
    sealed = [{"type": "reasoning.encrypted", "data": data} for data in "ab"]
    server.script(
        "", [raw(sse(chunk("stop", content="hi", reasoning_details=[unsigned, *sealed])))]
    )
    assert (await ask(models)).private == {"reasoning_details": sealed}


async def test_19_reasoning_reaches_no_other_model_and_survives_no_compaction(server, models):
    server.script("", [{"reasoning": "hm", "tool_calls": [LS]}, OK])
    history = answered((await ask(models)).message)
    await ask(models, *history, model=FALLBACK)
    assert "reasoning_details" not in replayed(server)[0]
    await ask(models, *apply_compaction([GOAL, *history], "notes", 1, GOAL.text))
    assert "reasoning_details" not in replayed(server)[0]


async def test_19_reasoning_is_bound_to_all_that_came_before_it(server, models):
    server.script("", [{"reasoning": "hm", "tool_calls": [LS]}] * 3 + [OK])
    history = []
    for model in (PRIMARY, FALLBACK, PRIMARY):
        history += answered((await ask(models, *history, model=model)).message)
    assert (await ask(models, *history)).retries == []
    assert len((await ask(models, *history, tools=())).retries) == 1
    history[1] = ToolMessage(history[1].call_id, "trimmed")
    assert len((await ask(models, *history)).retries) == 1


async def test_19_refused_reasoning_is_dropped_once_and_for_all(server, models):
    server.script("", [OK, {"reasoning": "new", "tool_calls": [LS]}, OK])
    stale = {"reasoning_details": [{"type": "reasoning.text", "text": "old", "signature": "x"}]}
    history = answered(AssistantMessage(PRIMARY, "", (ToolCall("a", "bash", {}),), stale))
    second = await ask(models, *history)
    third = await ask(models, *history, *answered(second.message))
    assert (len(second.retries), third.retries, asked(server)) == (1, [], [PRIMARY] * 3)
    assert ["reasoning_details" in each for each in replayed(server)] == [False, True]


async def test_20_an_empty_reply_is_retried_and_paid_for(server, models):
    body = sse(chunk("length", content=None, reasoning_content="all of it") | {"usage": USAGE})
    server.script("", [raw(body)])
    outcome = await ask(models)
    assert (outcome.text, outcome.retries[0].usage.cost_usd) == ("ok", 0.25)
    assert "raise max_tokens" in outcome.retries[0].reason


async def test_20_no_empty_content_is_sent(server, models):
    server.script("", [OK, OK])
    turn = AssistantMessage(PRIMARY, " ", (ToolCall("a", "bash", {}),))
    await ask(models, turn, ToolMessage("a", " \n"), AssistantMessage(PRIMARY, ""), UserMessage(""))
    assert not server.refusals
    assert [each["content"] for each in replayed(server)] == [None]


@pytest.mark.parametrize(
    ("error", "window"),
    [
        ({"message": "This endpoint's maximum context length is 8192 tokens."}, 8192),
        (
            {"message": "request (5331 tokens) exceeds the available context size (4096 tokens)"},
            4096,
        ),
        ({"message": "Context size has been exceeded."}, 1_000_000),
        ({"metadata": {"raw": "prompt is too long: 210000 tokens > 200000 maximum"}}, 200_000),
        ({"metadata": {"error_type": "context_length_exceeded"}}, 1_000_000),
        ({"code": "context_length_exceeded"}, 1_000_000),
    ],
)
async def test_21_overflow_is_recognised(server, models, error, window):
    server.script("", [raw(json.dumps({"error": error}), 400)])
    with pytest.raises(ContextOverflowError) as caught:
        await ask(models)
    assert (caught.value.window, asked(server)) == (window, [PRIMARY])
    assert await models.input_limit(request()) > 900_000  # one error misleads no other task


async def test_22_a_cap_is_always_sent_and_402_is_not_repeated(server, models):
    server.script("", [always({"status": 402, "message": "can only afford 10"})])
    with pytest.raises(ModelError, match="Add credit") as caught:
        await ask(models, fallback="")
    assert caught.value.reason == "MODEL_NO_CREDIT"
    assert [body["max_tokens"] for body in server.requests] == [16_384]


async def test_22_a_402_with_retry_after_is_repeated(server, models):
    server.script("", [{"faults": [{"status": 402, "retry_after": 0}], **OK}])
    await ask(models)
    assert asked(server) == [PRIMARY] * 2


async def test_23_no_parameter_narrows_the_hosts_and_a_404_is_explained(server, models):
    server.script("", [always({"status": 404, "message": "No endpoints found", "model": PRIMARY})])
    outcome = await ask(models)
    assert "No endpoints found" in outcome.retries[0].reason
    assert asked(server) == [PRIMARY, FALLBACK]
    narrowing = {"provider", "max_completion_tokens", "tool_choice", "temperature", "reasoning"}
    assert not narrowing & server.requests[0].keys()


async def test_24_reasoning_effort_for_openai(server, connect):
    def like_openai(body):
        refusal = {"status": 400, "message": "Use /v1/responses, or set reasoning_effort to none"}
        return OK if body.get("reasoning_effort") == "none" else always(refusal)

    server.script("", [like_openai])
    with pytest.raises(ModelError, match="reasoning_effort"):
        await ask(await connect(model_dialect="openai"), fallback="")
    await ask(await connect(model_dialect="openai", model_reasoning_effort="none"))
    assert asked(server) == [PRIMARY] * 2
    assert server.requests[1].keys() == {
        *("model", "messages", "tools", "stream", "stream_options"),
        *("max_completion_tokens", "reasoning_effort"),
    }


async def test_25_a_good_reply_depends_on_nothing_that_follows_it(server, models):
    async def reset_after_the_finish(exchange):
        exchange.start(200, "text/event-stream")
        await exchange.send(sse(chunk("stop", content="hi") | {"usage": USAGE}, end="").encode())
        await received.wait()
        exchange.reset()

    received, events = asyncio.Event(), []
    server.routes = {"POST /chat/completions": reset_after_the_finish}
    async for event in models.stream(request()):
        events.append(event)
        received.set()
    assert (Outcome(events).usage.cost_usd, Outcome(events).retries) == (0.25, [])
