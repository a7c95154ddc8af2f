"""What real providers refuse. Each refusal is an HTTP 400."""

import hashlib
import json
import re
from collections.abc import Iterator

from workcell.testing.script import Json, ListedModel, text_of

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


def count_prompt_tokens(body: Json) -> int:
    characters = len(json.dumps(body["tools"])) if body.get("tools") else 0
    images = 0
    for message in body["messages"]:
        characters += len(text_of(message))
        images += _count_images(message)
        for call in message.get("tool_calls") or ():
            characters += len(call["function"]["name"]) + len(call["function"]["arguments"])
    return (
        characters // CHARACTERS_PER_TOKEN + 3 * len(body["messages"]) + images * TOKENS_PER_IMAGE
    )


def sign(body: Json, reasoning: str) -> str:
    *_, context = _contexts(body)
    return _digest(context, reasoning)


def _contexts(body: Json) -> Iterator[str]:
    """Claude binds reasoning to the model, the tools and every message that came before it."""
    context = _digest(body["model"], body.get("tools"))
    for message in body["messages"]:
        yield context
        # A cache breakpoint moves from turn to turn, and is no part of what was said.
        said = {"content": [text_of(message), _count_images(message)]}
        context = _digest(context, message | said)
    yield context


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def refusals(body: Json, model: ListedModel, prompt_tokens: int) -> Iterator[str]:
    own = [tool for tool in body.get("tools", ()) if tool["type"] != "openrouter:web_search"]
    names = [tool["function"]["name"] for tool in own]
    if body.get("tools") == []:
        yield "tools: must not be empty"
    if len(set(names)) < len(names):
        yield "tools: names must be unique"
    yield from (f"tools: invalid name {name!r}" for name in names if not _NAME.fullmatch(name))
    for index, tool in enumerate(own):
        if not {"oneOf", "allOf", "anyOf"}.isdisjoint(tool["function"].get("parameters") or ()):
            yield f"tools.{index}: input_schema does not support oneOf, allOf, or anyOf at the top"
    for index, message in enumerate(body["messages"]):
        yield from (f"messages.{index}: {fault}" for fault in _message_faults(message, model))
    if any(message.get("reasoning_details") for message in body["messages"]):
        yield from _reasoning_faults(body)
    yield from _pairing_faults(body["messages"])
    if body["messages"][-1]["role"] not in ("user", "tool"):
        yield "The conversation must end with a user message or a tool result"
    wanted = prompt_tokens + (body.get("max_tokens") or body.get("max_completion_tokens") or 0)
    if wanted > model.window:
        yield (
            f"This endpoint's maximum context length is {model.window} tokens. "
            f"However, you requested about {wanted} tokens."
        )


def _count_images(message: Json) -> int:
    content = message.get("content")
    return sum(part["type"] == "image_url" for part in content) if isinstance(content, list) else 0


def _message_faults(message: Json, model: ListedModel) -> Iterator[str]:
    content, calls = message.get("content"), message.get("tool_calls")
    if isinstance(content, list):
        texts = [part["text"] for part in content if part["type"] == "text"]
    else:
        texts = [] if content is None and calls else [content or ""]
    if content == [] or calls == [] or not all(text.strip() for text in texts):
        yield "content must be non-empty"
    if _count_images(message) and (message["role"] != "user" or not model.sees_images):
        yield "image input is not supported here"
    for call in calls or ():
        if not _NAME.fullmatch(call["function"]["name"]):
            yield f"invalid tool name {call['function']['name']!r}"
        if not _ID.fullmatch(call["id"]):
            yield f"invalid tool call id {call['id']!r}"
        if not isinstance(json.loads(call["function"]["arguments"]), dict):
            yield "tool call arguments must be a JSON object"


def _reasoning_faults(body: Json) -> Iterator[str]:
    for index, context in zip(range(len(body["messages"])), _contexts(body), strict=False):
        for detail in body["messages"][index].get("reasoning_details") or ():
            if detail.get("signature") != _digest(context, detail.get("text", "")):
                yield f"messages.{index}: Invalid `signature` in `thinking` block"


def _pairing_faults(messages: list[Json]) -> Iterator[str]:
    used: set[str] = set()
    awaited: set[str] = set()
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in awaited:
                yield f"unexpected tool result for the id {message['tool_call_id']!r}"
            awaited.discard(message["tool_call_id"])
            continue
        if awaited:
            yield f"tool calls have no result directly after them: {sorted(awaited)}"
        awaited = set()
        for call in message.get("tool_calls") or ():
            if call["id"] in used:
                yield f"tool call ids must be unique: {call['id']!r}"
            used.add(call["id"])
            awaited.add(call["id"])
