"""What real servers and weaker models ordinarily send ends no call, and passes for no success."""

import asyncio
import json
import struct

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_service.model.image_headers import image_size
from agent_service.model.markup import InlineReasoning, is_written_call
from agent_service.model.protocol import (
    AssistantMessage,
    ContextOverflowError,
    Image,
    ModelError,
    ToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
)
from agent_service.model.stack import timeouts_for
from agent_service.model.tool_schemas import coerced, portable_tool
from agent_service.settings.model import ModelSettings
from tests.integration.model.support import (
    FALLBACK,
    OK,
    PRIMARY,
    always,
    answered,
    ask,
    asked,
    chunk,
    fragment,
    json_objects,
    raw,
    request,
    sse,
)
from tests.support.services import eventually

LS = {"name": "bash", "arguments": {"command": "ls"}}
CHAT = "POST /chat/completions"


# Waiting


async def test_keep_alives_before_a_whole_tool_call_are_waited_for(server, connect):
    server.script("", [{"reasoning": "hm", "pause_seconds": 1.2, "tool_calls": [LS]}])
    outcome = await ask(await connect(model_stall_seconds=0.8, model_first_event_seconds=60))
    assert (outcome.retries, outcome.calls[0].name) == ([], "bash")


async def test_a_dead_stream_fails_over_long_before_a_quiet_one_would(server, connect):
    server.script("", [always({"kind": "silence", "model": PRIMARY})])
    settings = {"model_stall_seconds": 0.4, "model_quiet_seconds": 600}
    outcome = await ask(await connect(**settings, model_first_event_seconds=60))
    assert asked(server) == [PRIMARY, FALLBACK]
    assert "no data for 0.4 s" in outcome.retries[0].reason


@pytest.mark.parametrize(
    ("opening", "retried"),
    [(chunk(content="a"), "no output for"), (chunk("stop", content="a"), "")],
)
async def test_empty_chunks_are_only_keep_alives(server, connect, opening, retried):
    usual = server.routes[CHAT]

    async def endless(exchange):
        server.routes[CHAT] = usual
        exchange.start(200, "text/event-stream")
        await exchange.send(sse(opening, end="").encode())
        while not exchange.reader.at_eof():
            await exchange.send(sse(chunk(content=""), end="").encode())
            await asyncio.sleep(0.05)

    server.script("", [OK])
    server.routes[CHAT] = endless
    quiet = 0.8 if retried else 600  # a finished reply is not kept waiting for its usage
    models = await connect(
        model_stall_seconds=0.5, model_quiet_seconds=quiet, model_first_event_seconds=60
    )
    outcome = await ask(models)
    assert outcome.text == ("ok" if retried else "a")
    assert all(retried in retry.reason for retry in outcome.retries)


def test_by_default_a_local_model_with_no_fallback_may_be_silent_for_minutes():
    usual, last = (timeouts_for(ModelSettings(), 30, silent) for silent in (False, True))
    assert (usual.silence, usual.quiet) == ((120, 30), (300, 300))
    assert last.silence.later == 300 and last.quiet.first >= last.call_seconds


# Errors


@pytest.mark.parametrize(
    ("status", "message", "reason"),
    [
        (403, "Key limit exceeded (monthly limit). Manage it using the site", "MODEL_NO_CREDIT"),
        (403, "Budget limit exceeded (daily limit)", "MODEL_NO_CREDIT"),
        (400, "Your credit balance is too low to access the API", "MODEL_NO_CREDIT"),
        (403, "Project `p` does not have access to model `m`", "MODEL_NOT_FOUND"),
    ],
)
async def test_a_403_that_is_no_refusal_fails_over(server, models, status, message, reason):
    server.script("", [always({"status": status, "message": message, "model": PRIMARY})])
    assert (await ask(models)).model == FALLBACK
    with pytest.raises(ModelError) as caught:
        await ask(models, fallback="")
    assert caught.value.reason == reason


# Images


def png(width, height, tail=b""):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)
    return Image("image/png", header + tail)


def sent_images(body):
    return json.dumps(body).count('"type": "image_url"')


def looked_at(number, *images):
    turn = AssistantMessage(PRIMARY, "", (ToolCall(f"call_{number}", "bash", {}),))
    return [turn, ToolMessage(f"call_{number}", "Attached.", images)]


@pytest.mark.parametrize(
    "header",
    [
        png(9000, 70).data,
        b"GIF89a" + struct.pack("<HH", 9000, 70),
        b"\xff\xd8\xff\xe1\0\x06\xff\xc0ab\xff\xff\xc2\0\x11\x08" + struct.pack(">HH", 70, 9000),
        b"RIFF0000WEBPVP8 0000000\x9d\x01\x2a" + struct.pack("<HH", 9000, 70),
        b"RIFF0000WEBPVP8L0000\x2f" + struct.pack("<I", 8999 | 69 << 14),
        b"RIFF0000WEBPVP8X00000000" + (8999).to_bytes(3, "little") + (69).to_bytes(3, "little"),
    ],
)
def test_each_formats_size_is_read_and_a_cut_header_has_none(header):
    assert image_size(header) == (9000, 70)
    assert {image_size(header[:length]) for length in range(len(header))} == {(0, 0)}


async def test_an_image_that_is_too_large_is_never_sent(server, models):
    server.script("", [OK, OK])
    await ask(models, *looked_at(1, png(100, 8001), png(8000, 8000), png(1, 1, bytes(4_000_000))))
    (body,) = server.requests
    told = body["messages"][-2]["content"]
    assert sent_images(body) == 1
    assert "Image 1 was left out" in told and "100 by 8001" in told and "Image 3" in told


@pytest.mark.parametrize(("side", "count", "sent"), [(2000, 25, 25), (2001, 25, 15), (9, 101, 91)])
async def test_of_very_many_images_the_oldest_go(server, models, side, count, sent):
    server.script("", [OK, OK, OK])
    await ask(models, *looked_at(1, *[png(5, 5)] * (count - 1)), *looked_at(2, png(side, 5)))
    (body,) = server.requests
    assert sent_images(body) == sent and body["messages"][-2]["content"] == "Attached."


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "Multimodal data provided, but model does not support multimodal requests."),
        (400, "messages[3].content must be a string"),
        (404, "No endpoints found that support image input"),
        (500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
async def test_a_refused_image_is_left_out_from_then_on(server, models, status, message):
    refusal = {"status": status, "message": message}
    server.script("", [OK, OK, {"faults": [refusal], "tool_calls": [LS], "reasoning": "hm"}, OK])
    history = [*looked_at(1, png(1, 1)), *looked_at(2, png(2, 2))]
    outcome = await ask(models, *history)
    await ask(models, *history, *answered(outcome.message))

    assert asked(server) == [PRIMARY] * 3 and not server.refusals
    assert list(map(sent_images, server.requests)) == [2, 1, 1]  # the earlier one was accepted
    _, second, third = (body["messages"] for body in server.requests)
    assert message in second[-1]["content"] and third[: len(second)] == second


async def test_if_the_new_images_are_not_the_cause_all_go_and_then_the_error_stands(server, models):
    server.script("", [OK, OK, always({"status": 400, "message": "no good"})])
    with pytest.raises(ModelError, match="no good"):
        await ask(models, *looked_at(1, png(1, 1)), *looked_at(2, png(2, 2)), fallback="")
    assert list(map(sent_images, server.requests)) == [2, 1, 0]


async def test_an_outage_costs_no_image(server, models):
    server.script("", [OK, {"faults": [{"status": 503, "message": "x-vision is down"}], **OK}])
    await ask(models, *looked_at(1, png(1, 1)))
    assert list(map(sent_images, server.requests)) == [1, 1]


# Tools' schemas and arguments

TEXT = {"type": "string"}
ATTACH = {
    "type": "object",
    "$defs": {"link": {"properties": {"name": TEXT, "url": TEXT}, "required": ["name", "url"]}},
    "anyOf": [
        {"properties": {"name": TEXT, "rows": {"type": "array"}}, "required": ["name", "rows"]},
        {"$ref": "#/$defs/link"},
        {
            "allOf": [{"required": ["name"]}],
            "properties": {
                "url": {"type": "integer"},
                "more": {"$ref": "#/anyOf/0/properties/rows"},
            },
        },
    ],
}


async def test_a_choice_at_a_schemas_top_is_sent_as_one_object(server, models):
    given = {"name": "n", "more": "[1]"}
    server.script("", [{"tool_calls": [{"name": "attach", "arguments": given}]}])
    outcome = await ask(models, tools=[ToolSpec("attach", "Attaches.", ATTACH)])

    sent = server.requests[0]["tools"][0]["function"]
    schema = sent["parameters"]
    assert outcome.retries == [] and outcome.calls[0].arguments == {"name": "n", "more": [1]}
    assert (schema["required"], schema["properties"]["rows"]["items"]) == (["name"], {})
    assert '"required": ["name", "rows"]' in sent["description"]
    for valid in ({"rows": []}, {"url": "u"}, {"url": 3, "more": [1]}):
        jsonschema.validate({"name": "n"} | valid, schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid({"name": "n", "more": 1})


keywords = st.sampled_from(
    ["anyOf", "oneOf", "allOf", "$ref", "properties", "required", "type", "items", "$defs", "a"]
)
odd_schemas = st.recursive(
    st.sampled_from([True, None, 1, "#", "#/$defs/a", "#/anyOf/0", "array", "object", "a"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keywords, inner, max_size=4),
)


@given(st.dictionaries(keywords, odd_schemas), json_objects)
def test_any_schema_becomes_a_plain_object_and_loses_no_argument(schema, arguments):
    before = json.dumps(schema)
    sent = portable_tool(ToolSpec("t", "", schema))["parameters"]
    assert sent["type"] == "object" and not {"anyOf", "oneOf", "allOf", "$ref"} & sent.keys()
    assert coerced(arguments, schema).keys() == arguments.keys()
    assert json.dumps(schema) == before


NUMBERS = {"type": "array", "items": {"type": "number"}}


@pytest.mark.parametrize(
    ("form", "sent", "meant"),
    [
        (NUMBERS, '[1, "2.5"]', [1, 2.5]),
        ({"anyOf": [NUMBERS, {"type": "null"}]}, "[]", []),
        ({"type": "object", "properties": {"n": NUMBERS}}, '{"n": "[3]"}', {"n": [3]}),
        ({"type": "boolean"}, "true", True),
        ({"type": ["integer", "null"]}, "7", 7),
        (TEXT, "[1]", "[1]"),
        ({"anyOf": [NUMBERS, TEXT]}, "[1]", "[1]"),
        ({"anyOf": [{"type": "integer"}, {"enum": ["1"]}]}, "1", "1"),
        ({}, "[1]", "[1]"),
        (NUMBERS, "[1", "[1"),
        (NUMBERS, '{"a": 1}', '{"a": 1}'),
    ],
)
def test_json_in_a_string_is_decoded_only_where_no_string_fits(form, sent, meant):
    assert coerced({"x": sent}, {"properties": {"x": form}}) == {"x": meant}


async def test_arguments_that_were_encoded_twice_are_accepted(server, models):
    twice = json.dumps(json.dumps(LS["arguments"]))
    server.script("", [{"tool_calls": [{"name": "bash", "arguments": twice}]}])
    (made,) = (await ask(models)).calls
    assert (made.arguments, made.problem) == (LS["arguments"], "")


# Reasoning


@pytest.mark.parametrize("fields", [["reasoning"], ["reasoning", "reasoning_content"]])
async def test_reasoning_goes_back_in_the_field_that_it_came_in(server, connect, fields):
    pieces = [chunk(**dict.fromkeys(fields, piece)) for piece in ("let me ", "look")]
    server.script("", [raw(sse(*pieces, fragment("bash", "{}", id="a"), chunk("tool_calls"))), OK])
    models = await connect(model_dialect="compatible")
    history = answered((await ask(models)).message)
    await ask(models, *history)
    await ask(models, *history, model=FALLBACK)

    own, other = (body["messages"][2] for body in server.requests[1:])
    assert {key: own[key] for key in own if "reason" in key} == dict.fromkeys(fields, "let me look")
    assert "look" not in str(other)


async def test_a_server_that_takes_no_reasoning_back_is_asked_without_it(server, connect):
    refusal = {"status": 400, "message": "'messages.2' : property 'reasoning' is unsupported"}
    server.script("", [OK, {"faults": [refusal], **OK}])
    turn = AssistantMessage(PRIMARY, "Hi.", private={"reasoning": "hm"})
    await ask(await connect(model_dialect="compatible"), turn, UserMessage("More."))
    assert [("reasoning" in body["messages"][2]) for body in server.requests] == [True, False]
    assert asked(server) == [PRIMARY, PRIMARY]


async def test_reasoning_in_tags_is_hidden_and_replayed_to_its_model_only(server, models):
    text = '\n<think>\nThree, I think, though it may be four.\n</think>\n\n{"n": 3}'
    server.script("", [{"text": text}, OK])
    outcome = await ask(models)
    await ask(models, outcome.message, UserMessage("More."))
    await ask(models, outcome.message, UserMessage("More."), model=FALLBACK)

    assert outcome.text == outcome.shown == '{"n": 3}'
    assert [body["messages"][2]["content"] for body in server.requests[1:]] == [text, '{"n": 3}']


async def test_reasoning_with_only_a_closing_tag_is_held_back_once_it_was_seen(server, models):
    server.script("", [{"text": "It may be three.\n</think>\n\nThree."}] * 2)
    first = await ask(models)
    second = await ask(models, first.message, UserMessage("Again."))
    assert first.text == second.text == second.shown == "Three."


async def test_reasoning_that_never_ends_is_no_answer(server, models):
    server.script("", [raw(sse(chunk(content="<think>It may be"), chunk("stop")))])
    outcome = await ask(models)
    assert "empty" in outcome.retries[0].reason and "may be" not in str(outcome.events)


@given(
    st.sampled_from(
        [
            ("<think>a</think>", "b <think>c</think>"),
            (" <thought>a < b</thought>\n<think></think> ", "<b>"),
            ("[THINK]a[/THINK]", "[1]"),
            ("", "<thin"),
            ("", " \n<thinker>"),
            ("", "Strip the `</think>`\n tag, or </think> alone.\n```\n</think>\n```"),
        ]
    ),
    st.sets(st.integers(0, 60)),
    st.booleans(),
)
def test_reasoning_is_parted_from_text_wherever_the_stream_is_cut(parts, cuts, expect_lone_tag):
    whole, parser = "".join(parts), InlineReasoning(expect_lone_tag=expect_lone_tag)
    bounds = [0, *sorted(cuts), None]
    shown = "".join(parser.feed(whole[a:b]) for a, b in zip(bounds, bounds[1:], strict=False))  # noqa: RUF007
    reasoning, text, rest = parser.finish(may_have_lone_tag=True)
    assert (reasoning, text) == parts and shown + rest == text


# Calls that are written as text

CALL_JSON = '{"name": "bash", "arguments": {"command": "ls"}}'
CALL_XML = "<tool_call>\n<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>"


@pytest.mark.parametrize(
    "text",
    [
        f"Now I'll look.\n\n{CALL_XML}\n</tool_call>",
        "<function=bash>\n<parameter=command>cat <<E\n```\ncode\n```\nE</parameter>",
        f"<tool_call>\n{CALL_JSON}\n</tool_call>",
        "<tool_call>bash\n<arg_key>command</arg_key>",
        f"```xml\n{CALL_XML}\n```",
        '<function_calls>\n<invoke name="bash">',
        '[TOOL_CALLS]bash[ARGS]{"command": "ls"}',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.bash:0",
        "<\uff5ctool\u2581calls\u2581begin\uff5c>",
        "<|channel|>commentary to=functions.bash <|message|>{}",
        CALL_JSON,
        f"[{CALL_JSON}]",
        f"{CALL_JSON}\n\nThis will list the files.",
        f"Let me look: {CALL_JSON}",
        f'The settings are {{"a": 1}}, so: <tools>\n{CALL_JSON}\n</tools>',
        f"I'll list them:\n```\n<tool_call>{CALL_JSON}</tool_call>\n```",
        f"I'll list them:\n```\n{CALL_XML}\n```",
        '{"name": "bash", "arguments": {"command": "cat <<E\n```\n`a`\n```\nE"}}',
        f"I'll list them.\n```json\n{CALL_JSON}\n```\n",
        '{\n  "type": "function",\n  "name": "bash",\n  "parameters": {}\n}',
    ],
)
def test_a_call_in_any_familys_format_is_noticed(text):
    assert is_written_call(text, ["bash"])


@pytest.mark.parametrize(
    "text",
    [
        "The parser now handles `<tool_call>{...}` and `<function=bash>`.",
        "I added a branch for the <tool_call> tag.",
        f"Qwen writes this:\n```\n{CALL_XML}\n```\nThe parser reads it.",
        f"Qwen writes this:\n```\n{CALL_XML.replace('bash', 'lookup')}\n```",
        f"The parser reads `{CALL_JSON}`",
        f"```json\n{CALL_JSON}\n```\nThat is the format.",
        '{"name": "bash", "version": "5.2"}',
        '{"name": "lookup", "arguments": {}}',
        "[" * 5000,
    ],
)
def test_an_answer_may_show_or_discuss_a_call(text):
    assert not is_written_call(text, ["bash"])


# Prompt caching


async def test_qwen_gets_cache_breakpoints_that_move_with_the_conversation(server, models):
    qwen = server.add_model("qwen/qwen3-coder-plus")
    server.script("", [{"tool_calls": [LS], "reasoning": "hm"}] * 3)
    history = []
    for _ in range(3):
        history += answered((await ask(models, *history, model=qwen)).message)
    marked = [
        [n for n, message in enumerate(body["messages"]) if "cache_control" in str(message)]
        for body in server.requests
    ]
    assert marked == [[0, 1], [0, 1, 3], [0, 3, 5]] and not server.refusals


async def test_vercels_gateway_is_asked_to_cache(server, connect):
    server.script("", [OK])
    await ask(await connect(model_dialect="vercel"))
    assert server.requests[0]["providerOptions"] == {"gateway": {"caching": "auto"}}


# Prompts that are cut without an error


async def counting(server, connect, counts):
    """A server that lists no window, and reports these counts of prompt tokens."""
    server.routes["GET /models"] = lambda exchange: exchange.reply(200, {"data": [{"id": PRIMARY}]})
    server.script("", [{"tool_calls": [LS], "usage": usage} for usage in counts])
    return await connect()


def tokens(*counts):
    return [{"prompt_tokens": count} for count in counts]


async def read_pages(models, pages, page="some words " * 300):
    history = []
    for _ in range(pages):
        message = (await ask(models, *history)).message
        history += [message, ToolMessage(message.calls[0].id, page)]


@pytest.mark.parametrize(
    ("counts", "window"),
    [
        (tokens(3000, 3800, 3900), 4096),  # whole messages were dropped
        (tokens(3400, 4096, 4096), 4096),
        (tokens(7000, 7800, 4098), 8192),  # half of the window was kept
        (tokens(1100, 1100, 1100), 2048),  # fewer tokens than the prompt has words
    ],
)
async def test_a_cut_prompt_is_an_overflow_and_its_window_is_learned(
    server, connect, counts, window
):
    models = await counting(server, connect, counts)
    with pytest.raises(ContextOverflowError, match="OLLAMA_CONTEXT_LENGTH") as caught:
        await read_pages(models, 3)
    assert (len(server.requests), caught.value.window) == (3, window)
    assert caught.value.usage.prompt_tokens == counts[-1]["prompt_tokens"]
    assert await models.input_limit(request()) == window * 3 // 4


@pytest.mark.parametrize(
    ("counts", "page"),
    [
        (tokens(3000, 3650, 4300), "some words " * 300),
        (tokens(3000, 3200, 3400), "=" * 9000),
        (tokens(10, 10, 10), "some words " * 300),
        (tokens(1500, 1500, 1500), "some words " * 100),
        (
            [*tokens(3000), *({"prompt_tokens": 1100, "cached_tokens": n} for n in (3000, 4100))],
            "some words " * 300,
        ),
    ],
)
async def test_a_low_count_may_have_another_cause(server, connect, counts, page):
    await read_pages(await counting(server, connect, counts), 3, page)
    assert len(server.requests) == 3


# Cancelled calls


async def test_a_cancelled_call_reports_an_estimate_and_one_that_never_began_does_not(
    server, connect
):
    server.script(
        "", [{"reasoning": "hm " * 1000, "faults": [{"kind": "stall", "after_events": 99}]}]
    )
    models, heard = await connect(model_max_concurrency=1), []
    calls = [
        asyncio.create_task(ask(models, on_cancel=lambda *spent: heard.append(spent)))
        for _ in range(2)
    ]
    await eventually(lambda: server.requests)
    await asyncio.sleep(0.2)
    for each in reversed(calls):
        each.cancel()
    await asyncio.wait(calls)

    ((model, usage),) = heard
    assert model == PRIMARY and usage.prompt_tokens and usage.completion_tokens > 400
    assert usage.cost_usd == pytest.approx(
        (usage.prompt_tokens * 2 + usage.completion_tokens * 10) / 1e6
    )
