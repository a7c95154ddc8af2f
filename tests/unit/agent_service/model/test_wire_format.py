import json
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_service.model import outgoing, stored
from agent_service.model.chat import EventParser
from agent_service.model.incoming import ReplyBuilder
from agent_service.model.outgoing import FRESH_START, encoded_body
from agent_service.model.protocol import (
    AssistantMessage,
    LastEncoded,
    ModelRequest,
    ToolMessage,
    ToolSpec,
    UserMessage,
)
from tests.integration.model.support import (
    PRIMARY,
    answered,
    chunk,
    histories,
    json_objects,
    request,
    sse,
)
from workcell.testing.replies import Completion
from workcell.testing.script import ListedModel, Turn
from workcell.testing.strict import refusals

LISTED = ListedModel(id=PRIMARY)
quick = settings(max_examples=40)
turns = st.builds(
    Turn,
    text=st.text().map("x\u2028".__add__),
    reasoning=st.text(),
    tool_calls=st.lists(
        st.fixed_dictionaries({"name": st.just("bash"), "arguments": json_objects}), max_size=3
    ),
    **dict.fromkeys(["delay_seconds", "stream_seconds"], st.just(0)),
    usage=st.just({}),
    faults=st.just([]),
    finish_reason=st.just(""),
)


def body_of(messages):
    asking = ModelRequest("system", messages, model=PRIMARY)
    return json.loads(encoded_body(asking, "openrouter", "", True))


def receive(pieces):
    parser, builder = EventParser(), ReplyBuilder(request(model=PRIMARY))
    for piece in pieces:
        for data in parser.feed(piece):
            builder.add(json.loads(data))
    return builder.finish()[1].message


def stream_of(turn):
    completion = Completion(turn, body_of(request().messages), LISTED, 1)
    return ": keep-alive\n\n" + sse(*completion.deltas(), *completion.ending(), end="")


@quick
@given(turns, st.sampled_from(["\n", "\r\n", "\r"]), st.data())
def test_a_stream_cut_at_any_bytes_gives_the_same_message(turn, newline, data):
    stream = stream_of(turn).replace("\n", newline).encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=50)))
    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert receive(pieces) == receive([stream]) == receive(bytes([byte]) for byte in stream)


@quick
@given(turns)
def test_a_message_survives_the_wire_and_the_store(turn):
    message = receive([stream_of(turn).encode()])
    message = stored.decode(json.loads(json.dumps(stored.encode(message))))
    body = body_of(request(*answered(message), request().messages[0]).messages)
    sent = body["messages"][2]
    assert sent["content"] == turn.text
    assert [json.loads(call["function"]["arguments"]) for call in sent.get("tool_calls", [])] == [
        call.arguments for call in turn.tool_calls
    ]
    assert "".join(each["text"] for each in sent.get("reasoning_details", [])) == turn.reasoning
    assert not list(refusals(body, LISTED, 0))


@quick
@given(histories())
def test_any_history_is_stored_whole_and_extends_its_own_past(history):
    assert [stored.decode(json.loads(json.dumps(stored.encode(m)))) for m in history] == history
    whole = body_of(history)["messages"]
    for end, following in enumerate(history):
        if end and not isinstance(following, ToolMessage):
            earlier = body_of(history[:end])["messages"]
            assert whole[: len(earlier)] == earlier


@quick
@given(histories(), st.randoms())
def test_even_a_damaged_history_is_sent_in_a_valid_form(history, random):
    damaged = [history[0], *random.choices(history, k=len(history)), history[0]]
    assert not list(refusals(body_of(damaged), LISTED, 0))


@settings(max_examples=100)
@given(histories(), st.randoms(use_true_random=True))
def test_a_body_has_the_same_bytes_whatever_was_encoded_before_it(history, random):
    tools = [ToolSpec(name, "", {}) for name in "ab"]
    asking, options = ModelRequest("system", [], tools, PRIMARY), ["openrouter", "", True]
    for message in [*history, *random.choices(history, k=len(history))]:
        if isinstance(message, AssistantMessage) and random.random() < 0.2:
            message = replace(message, private={**message.private, FRESH_START: True})
        asking.messages.append(message)
        match random.randrange(20):
            case 0:
                asking = replace(asking, model=random.choice([PRIMARY, "qwen/any"]))
            case 1:
                asking = replace(asking, system=random.choice(["", "other"]))
            case 2:
                asking = replace(asking, tools=random.sample(tools, random.randrange(3)))
            case 3:
                options[0] = random.choice(["openrouter", "openai"])
            case 4:
                options[2] = not options[2]
            case 5:
                asking.messages[random.randrange(len(asking.messages))] = UserMessage("Changed.")
        if random.random() < 0.7:
            afresh = replace(asking, last_encoded=LastEncoded())
            body = encoded_body(asking, *options)
            assert body == encoded_body(afresh, *options) == json.dumps(json.loads(body)).encode()


def test_earlier_turns_and_tools_are_not_encoded_again(monkeypatch):
    encoded = []
    monkeypatch.setattr(outgoing, "_encode", lambda value: encoded.append(str(value)) or b"{}")
    asking = ModelRequest("", [UserMessage("<goal>")], [ToolSpec("<tool>", "", {})], PRIMARY)
    for number in range(5):
        asking.messages.extend([AssistantMessage(PRIMARY, f"<{number}>"), UserMessage("Go on.")])
        encoded_body(asking, "openrouter", "", True)

    assert {"".join(encoded).count(text) for text in ("<goal>", "<tool>", "<0>", "<4>")} == {1}


def test_the_stored_format_is_fixed():
    call = {"id": "a", "name": "bash", "arguments": {"n": 1}, "problem": ""}
    image = {"media_type": "image/png", "data": "cG5n"}
    for record in (
        {"role": "user", "text": "hi", "images": [image]},
        {"role": "assistant", "model": "m", "text": "", "calls": [call], "private": {"k": 1}},
        {"role": "tool", "call_id": "a", "text": "out", "images": []},
    ):
        assert stored.encode(stored.decode(record)) == record


def test_half_characters_are_joined_or_replaced():
    pieces = [chunk(content=text) for text in ("a\ud83d", "\ude00b", "\ude00")]
    message = receive(f"data: {json.dumps(piece)}\n\n".encode() for piece in pieces)
    assert message.text == "a\U0001f600b\ufffd"
