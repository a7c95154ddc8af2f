"""Makes any value fit for an event: valid, masked, and small enough for a reply."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct, Value

from agent_service.model.protocol import AssistantMessage, ToolCall, ToolMessage, UserMessage
from agent_service.text import head_and_tail, valid_text
from workcell._common.fields import is_repeated
from workcell._server.masking import MASK, Masker
from workcell._server.offloading import offload_if_large
from workcell.agent import v1 as pb

M = TypeVar("M", bound=UserMessage | AssistantMessage | ToolMessage)

MAX_REPLY_BYTES = 900 * 1024
SHORTEST_CLIP_CHARS = 64

_HOLDS_SECRET = (
    f"Nothing was done: your call held one of this task's secrets, where {MASK} now stands. "
    "Leave that value out, or have the program read it from its environment."
)


def rewrite_strings(message: Message, rewrite: Callable[[str], str]) -> None:
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, rewrite(value))
        elif field.message_type and field.message_type.GetOptions().map_entry:
            for key in list(value):
                if isinstance(value[key], str):
                    value[key] = rewrite(value[key])
                else:
                    rewrite_strings(value[key], rewrite)
        elif field.message_type:
            for item in value if is_repeated(field) else [value]:
                rewrite_strings(item, rewrite)
        elif field.type == field.TYPE_STRING:
            value[:] = [rewrite(item) for item in value]


def holds_secret(message: Message, masker: Masker) -> bool:
    """One search of its binary form is quicker than one for each string."""
    return bool(masker.spans(message.SerializeToString().decode(errors="replace")))


async def mask(message: Message, masker: Masker) -> None:
    def rewrite() -> None:
        if holds_secret(message, masker):
            rewrite_strings(message, masker.text)

    await offload_if_large(message.ByteSize(), rewrite)


def masked(message: M, masker: Masker, prose_tools: Container[str] = ()) -> M:
    """The same for a message to or from the model."""
    changes: dict[str, Any] = {"text": masker.text(valid_text(message.text))}
    if isinstance(message, AssistantMessage):
        changes["calls"] = tuple(_masked_call(call, masker, prose_tools) for call in message.calls)
        # Signed reasoning can't be masked, so if it holds a secret, it goes.
        if masker.json(message.private) != message.private:
            changes["private"] = {}
    return replace(message, **changes)


def _masked_call(call: ToolCall, masker: Masker, prose_tools: Container[str]) -> ToolCall:
    """A call runs as it is stored, so one that has a mask in place of a value must not run."""
    arguments = masker.json(call.arguments)
    if call.name not in prose_tools and arguments != call.arguments:
        return replace(call, arguments=arguments, problem=call.problem or _HOLDS_SECRET)
    return replace(call, arguments=arguments)


def clip(message: Message, room: int = MAX_REPLY_BYTES) -> None:
    """Shortens the longest strings until the message fits."""
    length = room
    while message.ByteSize() > room and (length := length // 2) >= SHORTEST_CLIP_CHARS:
        rewrite_strings(message, partial(head_and_tail, limit=length))
    if message.ByteSize() > room:
        _drop_json(message)


def clip_event(event: pb.Event) -> None:
    """A result gives up its trace before its answer, and a very long trace loses its middle."""
    if not event.HasField("finished"):
        clip(event)
        return
    result = event.finished.result
    holder = pb.Result(trace=result.trace)
    result.ClearField("trace")
    clip(result)
    room = MAX_REPLY_BYTES - result.ByteSize()
    clip(holder, room)
    while holder.trace and holder.ByteSize() > room:
        del holder.trace[len(holder.trace) // 4 : len(holder.trace) // 2 + 1]
    result.MergeFrom(holder)


def _drop_json(message: Message) -> None:
    """For JSON that is large because it has many values, and not because they are long."""
    for field, value in message.ListFields():
        if isinstance(value, Struct | Value):
            message.ClearField(field.name)
        elif isinstance(value, Message):
            _drop_json(value)
