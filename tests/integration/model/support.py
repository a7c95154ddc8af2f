import asyncio
import contextlib
import json
import re
from dataclasses import dataclass

import pytest
from hypothesis import strategies as st

from agent_service.model.protocol import (
    AssistantMessage,
    Image,
    ModelRequest,
    Retry,
    TextDelta,
    ToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
)

PRIMARY = "anthropic/claude-sonnet-5.5"
FALLBACK = "openai/gpt-6-luna"
SMALL = "scripted/small"
GOAL = UserMessage("the goal")
BASH = ToolSpec("bash", "Runs a command.", {"type": "object"})
OK = {"text": "ok"}
DONE = "data: [DONE]\n\n"


class MemoryStore:
    def __init__(self):
        self.entries = {}

    async def get(self, tenant, key):
        return self.entries.get((tenant, key))

    async def put(self, tenant, key, value, ttl_seconds, max_entries):
        self.entries[tenant, key] = value


@dataclass
class Outcome:
    events: list

    def __getattr__(self, name):
        """The reply's fields, and its message's."""
        reply = self.events[-1]
        return getattr(reply if hasattr(reply, name) else reply.message, name)

    @property
    def retries(self):
        return [event for event in self.events if isinstance(event, Retry)]

    @property
    def shown(self):
        """What a caller sees who drops the deltas at each retry."""
        text = ""
        for event in self.events:
            text = "" if isinstance(event, Retry) else text
            text += event.text if isinstance(event, TextDelta) else ""
        return text


def request(*later, **options):
    return ModelRequest("Be brief.", [GOAL, *later], **{"tools": [BASH]} | options)


async def ask(models, *later, **options):
    return Outcome([event async for event in models.stream(request(*later, **options))])


def answered(message):
    return [message, *(ToolMessage(call.id, call.problem or "done") for call in message.calls)]


def asked(server):
    return [body["model"] for body in server.requests]


def always(fault, **more):
    return {"faults": [{"times": "always", **fault}], **OK, **more}


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def fragment(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def sse(*chunks, end=DONE):
    return "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in chunks) + end


def raw(body, status=200):
    """A turn that is first answered with exactly this body, and then with "ok"."""
    return {"faults": [{"kind": "raw", "body": body, "status": status}], **OK}


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
json_objects = st.dictionaries(st.text(), json_values, max_size=3)
images = st.lists(st.builds(Image, st.just("image/png"), st.binary()), max_size=1).map(tuple)


@st.composite
def histories(draw, texts=None, max_turns=6):
    """Well-formed conversations by two models, with names and texts that no provider accepts."""
    texts = st.text() if texts is None else texts
    messages = [GOAL]
    for turn in range(draw(st.integers(0, max_turns))):
        calls = tuple(
            ToolCall(f"call_{turn}_{n}", draw(st.just("bash") | st.text()), draw(json_objects))
            for n in range(draw(st.integers(0, 3)))
        )
        model = draw(st.sampled_from([PRIMARY, FALLBACK]))
        messages.append(AssistantMessage(model, draw(texts), calls, {"reasoning_content": "hm"}))
        messages += [ToolMessage(call.id, draw(texts), draw(images)) for call in calls]
        if not calls or draw(st.booleans()):
            messages.append(UserMessage(draw(texts), draw(images)))
    return messages


class WithdrawnError(Exception):
    pass


async def assert_withdrawn_at_the_last_byte(connect, **settings):
    """A call whose `before_send` raises has sent all but one byte, and is not tried again."""
    missing, almost_whole, closed = [], asyncio.Event(), asyncio.Event()

    async def serve(reader, writer):
        with contextlib.closing(writer):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"GET"):
                return writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
            await reader.readexactly(length - 1)
            almost_whole.set()
            missing.append(1 - len(await reader.read()))
            return closed.set()

    async def withdraw():
        await almost_whole.wait()
        raise WithdrawnError

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, asyncio.timeout(30):
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        models = await connect(model_base_url=url, primary_model="any", **settings)
        with pytest.raises(WithdrawnError):
            await ask(models, UserMessage("x" * 50_000), before_send=withdraw)
        await closed.wait()
    assert missing == [1]
