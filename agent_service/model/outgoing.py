"""Our messages in the chat format, made valid for the model that is about to read them."""

import base64
import hashlib
import json
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

from agent_service.model.protocol import (
    AssistantMessage,
    Image,
    Message,
    ModelRequest,
    ToolMessage,
    UserMessage,
)
from agent_service.model.tool_schemas import portable_tool

Json = dict[str, Any]

# In a message's `private`: it was written with earlier reasoning left out, and is bound to that.
FRESH_START = "fresh_start"
# Reasoning goes back as it came: in one of these fields, or in tags at the start of the text.
REASONING_FIELDS = ("reasoning_content", "reasoning")
INLINE_REASONING = "inline_reasoning"
REASONING_KEYS = (*REASONING_FIELDS, INLINE_REASONING)
# Alibaba hosts these, and caches only up to a block that is marked.
_NEED_BREAKPOINTS = ("qwen/", "deepseek/deepseek-v3.2")
_CACHED = {"cache_control": {"type": "ephemeral"}}
_VALID_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_NO_RESULT = "This call was interrupted, and its outcome is unknown."


def encoded_body(request: ModelRequest, dialect: str, effort: str, sees_images: bool) -> bytes:
    messages = _encoded_messages(request, sees_images, details=dialect == "openrouter")
    if dialect == "openrouter" and request.model.lstrip("~").startswith(_NEED_BREAKPOINTS):
        messages = _with_breakpoints(messages)
    cap = "max_completion_tokens" if dialect == "openai" else "max_tokens"
    return b'{"model": %b, "messages": [%b], %b%b, %b}' % (
        _encode(request.model),
        b", ".join(messages),
        _encode({"stream": True, cap: request.max_tokens})[1:-1],
        b', "tools": ' + _encoded_tools(request) if request.tools else b"",
        _encode(_options(request, dialect, effort))[1:-1],
    )


def _encode(value: object) -> bytes:
    return json.dumps(value).encode()


def _options(request: ModelRequest, dialect: str, effort: str) -> Json:
    options: Json = {}
    if request.temperature is not None:
        options["temperature"] = request.temperature
    if dialect == "vercel":
        options["providerOptions"] = {"gateway": {"caching": "auto"}}
    if dialect != "openrouter":
        options["stream_options"] = {"include_usage": True}
        return options | ({"reasoning_effort": effort} if effort else {})
    # Otherwise a small window silently loses the middle of the prompt.
    options["plugins"] = [{"id": "context-compression", "enabled": False}]
    if request.session_id:
        options["session_id"] = request.session_id
    if "anthropic/" in request.model:  # most other vendors cache unasked
        options |= _CACHED
    return options | ({"reasoning": {"effort": effort}} if effort else {})


def _encoded_tools(request: ModelRequest) -> bytes:
    last, tools = request.last_encoded, list(request.tools)
    if tools != last.tools:
        functions = [{"type": "function", "function": portable_tool(tool)} for tool in tools]
        last.tools, last.tools_json = tools, _encode(functions)
    return last.tools_json


def _encoded_messages(request: ModelRequest, sees_images: bool, details: bool) -> list[bytes]:
    last, messages = request.last_encoded, list(request.messages)
    form = (request.model, request.system, sees_images, details)
    if form == last.form and _only_adds_turns(messages, last.messages):
        start, new, taken = last.messages_json, messages[len(last.messages) :], set(last.call_ids)
    else:
        system = {"role": "system", "content": request.system}
        start, new, taken = [_encode(system)] if request.system.strip() else [], messages, set()
    added = _chat_messages(new, request.model, taken, sees_images, details)
    last.messages_json = [*start, *map(_encode, added)]
    last.form, last.messages, last.call_ids = form, messages, taken
    return last.messages_json


def _only_adds_turns(messages: list[Message], earlier: list[Message]) -> bool:
    """Whether it goes on from the earlier history, in a way that leaves that JSON as it is."""
    new = messages[len(earlier) :]
    return (
        messages[: len(earlier)] == earlier
        and (not new or isinstance(new[0], AssistantMessage))
        and not any(isinstance(m, AssistantMessage) and FRESH_START in m.private for m in new)
    )


def _with_breakpoints(encoded: list[bytes]) -> list[bytes]:
    """After the system prompt, where the last request ended, and where this one does."""
    marked, end = list(encoded), len(encoded) - 1
    turns = (n for n in range(end, 0, -1) if json.loads(encoded[n])["role"] == "assistant")
    for index in {0, next(turns, 1) - 1, end}:
        message = json.loads(encoded[index])
        if content := message["content"]:
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            marked[index] = _encode(message | {"content": [parts[0] | _CACHED, *parts[1:]]})
    return marked


def portable_id(seed: str, taken: Container[str]) -> str:
    """Nine letters and digits, the one form that every provider accepts."""
    while (seed := hashlib.sha256(seed.encode()).hexdigest()[:9]) in taken:
        pass
    return seed


def _chat_messages(
    messages: Sequence[Message], model: str, taken: set[str], sees_images: bool, details: bool
) -> list[Json]:
    """A longer history gives a longer list with the same start, so that prompt caching works.

    `taken` has the ids of the calls before these messages, and gains theirs.
    """
    wire: list[Json] = []
    turns = list(_turns(messages))
    fresh = [n for n, (turn, _) in enumerate(turns) if turn and FRESH_START in turn.private]
    for number, (turn, after) in enumerate(turns):
        results = {each.call_id: each for each in after if isinstance(each, ToolMessage)}
        said = [each for each in after if isinstance(each, UserMessage)]
        if turn and (turn.calls or turn.text.strip()):
            own = turn.model == model
            private = turn.private if own and (not fresh or number >= fresh[-1]) else {}
            ids = []
            for call in turn.calls:
                ids.append(call.id if own and call.id not in taken else portable_id(call.id, taken))
                taken.add(ids[-1])
            wire.append(_assistant(turn, ids, private, details))
            images: list[Image] = []
            for call, call_id in zip(turn.calls, ids, strict=True):
                result = results.get(call.id) or ToolMessage(call.id, _NO_RESULT)
                content = result.text if result.text.strip() else "(no output)"
                wire.append({"role": "tool", "tool_call_id": call_id, "content": content})
                images += result.images
            if images:  # few providers take an image in a tool's result
                said.insert(0, UserMessage("The images from those tool results:", tuple(images)))
        wire += (_user(message, sees_images) for message in said)
    return wire


def _turns(messages: Sequence[Message]) -> Iterator[tuple[AssistantMessage | None, list[Message]]]:
    """Each of the model's messages, with whatever came before its next one."""
    turn: AssistantMessage | None = None
    after: list[Message] = []
    for message in messages:
        if isinstance(message, AssistantMessage):
            yield turn, after
            turn, after = message, []
        else:
            after.append(message)
    yield turn, after


def _assistant(turn: AssistantMessage, ids: list[str], private: Json, details: bool) -> Json:
    text = private.get(INLINE_REASONING, "") + turn.text
    message: Json = {"role": "assistant", "content": text if text.strip() else None}
    if turn.calls:
        message["tool_calls"] = [
            {
                **private.get("call_fields", {}).get(call.id, {}),
                "id": call_id,
                "type": "function",
                "function": {
                    "name": call.name if _VALID_NAME.fullmatch(call.name) else "invalid_tool_name",
                    # Sorted, since a store need not keep the order of keys.
                    "arguments": _to_json(call.arguments),
                },
            }
            for call, call_id in zip(turn.calls, ids, strict=True)
        ]
    fields = ("reasoning_details", "reasoning") if details else REASONING_FIELDS
    return message | {name: private[name] for name in fields if name in private}


_to_json = json.JSONEncoder(ensure_ascii=False, sort_keys=True).encode


def _user(message: UserMessage, sees_images: bool) -> Json:
    text = message.text if message.text.strip() else "(no text)"
    if not message.images:
        return {"role": "user", "content": text}
    if not sees_images:
        return {"role": "user", "content": f"{text}\n[Images left out: this model can't see them.]"}
    parts: list[Json] = [{"type": "text", "text": text}]
    for image in message.images:
        url = f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return {"role": "user", "content": parts}
