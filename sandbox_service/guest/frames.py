"""The wire format between the service and a guest. Both ends import it.

A frame is a kind, a stream number, a length, the payload and an end mark. The service opens every
stream, with a JSON request, and the guest ends every stream, with a JSON result. In between, each
side may send only what the other has given it credit for, so no stream can hold up another.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = 3  # The guest's, which it reports to a service that adopts it.

HELLO = 1  # A new attachment. The guest drops every stream and echoes the payload, unframed.
OPEN = 2
END = 3
PART = 4  # The front of a request or result that is too long for one frame.
CANCEL = 5
CREDIT = 6
DATA = 7
STDERR = 8
EOF = 9
STARTED = 10  # The command or operation runs, or the tunnel is connected.

MAX_PAYLOAD_BYTES = 256 * 1024
MAX_MESSAGE_BYTES = 8 * 1024 * 1024
WINDOW_BYTES = 1024 * 1024
# Asked for more, Python has the kernel map and unmap a buffer for each read, however little comes.
READ_BYTES = 64 * 1024
# Charged for each frame, so that a window of tiny frames takes no more memory than one of big ones.
FRAME_COST_BYTES = 256
# A sender waits for this much credit, and a receiver returns credit in lumps of this size.
CREDIT_STEP_BYTES = MAX_PAYLOAD_BYTES + FRAME_COST_BYTES

# What starts each piece of a diff: the lengths of the path and of the data that follow.
DIFF_HEADER = struct.Struct(">HI")
_HEADER = struct.Struct("!BII")
_END_MARK = b"\xa5"
# Zeros of this length complete any frame that a killed service left half sent, and spoil its mark.
PADDING_BYTES = _HEADER.size + MAX_PAYLOAD_BYTES + len(_END_MARK)


class ProtocolError(Exception):
    """The other end broke the rules."""


class RpcError(Exception):
    """Ends a stream with an error. The code is the name of a gRPC status code."""

    def __init__(self, code: str, reason: str, message: str) -> None:
        super().__init__(message)
        self.code, self.reason = code, reason
        self.result = {"refusal": [code, reason, message]}


def cost(payload: bytes) -> int:
    return len(payload) + FRAME_COST_BYTES


def encode(kind: int, stream: int, payload: bytes = b"") -> bytes:
    return b"".join((_HEADER.pack(kind, stream, len(payload)), payload, _END_MARK))


def encode_message(kind: int, stream: int, message: Mapping[str, object]) -> bytes:
    text = json.dumps(message).encode()
    if len(text) > MAX_MESSAGE_BYTES:
        advice = f"The call is over {MAX_MESSAGE_BYTES >> 20} MiB. Send large content as a file."
        raise RpcError("INVALID_ARGUMENT", "TOO_LARGE", advice)
    *parts, last = split(text)
    return b"".join([*(encode(PART, stream, part) for part in parts), encode(kind, stream, last)])


def decode_message(payload: bytes) -> Any:
    """A JSON object. The guest trusts its shape, and the service checks it."""
    try:
        message = json.loads(payload)
    except (ValueError, RecursionError):
        raise ProtocolError("a message is not JSON") from None
    if not isinstance(message, dict):
        raise ProtocolError("a message is not an object")
    return message


def split(data: bytes) -> list[bytes]:
    return [data[at : at + MAX_PAYLOAD_BYTES] for at in range(0, len(data), MAX_PAYLOAD_BYTES)]


class FrameReader:
    """Cuts bytes into (kind, stream, payload), and joins the parts of long messages."""

    def __init__(self, *, skip_padding: bool = False) -> None:
        self._skip_padding = skip_padding
        self._buffer = bytearray()
        self._parts: list[bytes] = []

    def feed(self, data: bytes | memoryview) -> list[tuple[int, int, bytes]]:
        buffer, frames = self._buffer, []
        buffer += data
        while buffer:
            if self._skip_padding and buffer[0] == 0:
                buffer[:] = buffer.lstrip(b"\0")
                self._parts.clear()
                continue
            if len(buffer) < _HEADER.size:
                break
            kind, stream, length = _HEADER.unpack_from(buffer)
            if not HELLO <= kind <= STARTED or length > MAX_PAYLOAD_BYTES:
                raise ProtocolError("a frame has a bad header")
            end = _HEADER.size + length
            if len(buffer) <= end:
                break
            if buffer[end] == 0 and self._skip_padding:
                del buffer[:end]
                continue
            if buffer[end] != _END_MARK[0]:
                raise ProtocolError("a frame has no end mark")
            payload = bytes(memoryview(buffer)[_HEADER.size : end])
            del buffer[: end + 1]
            if kind == PART:
                self._add_part(payload)
            else:
                frames.append((kind, stream, self._join_parts(kind, payload)))
        return frames

    def _add_part(self, payload: bytes) -> None:
        self._parts.append(payload)
        if len(payload) != MAX_PAYLOAD_BYTES:
            raise ProtocolError("a part of a message is short")
        if len(self._parts) * MAX_PAYLOAD_BYTES >= MAX_MESSAGE_BYTES:
            raise ProtocolError("a message is too long")

    def _join_parts(self, kind: int, payload: bytes) -> bytes:
        if not self._parts:
            return payload
        if kind not in (OPEN, END):
            raise ProtocolError("a message is cut short")
        parts, self._parts = self._parts, []
        return b"".join([*parts, payload])
