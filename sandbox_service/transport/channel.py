"""The service's end of the channel to one guest. Every byte from the guest is taken as hostile."""

import asyncio
import copy
import secrets
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from sandbox_service.guest import frames
from sandbox_service.guest.frames import ProtocolError
from sandbox_service.messages import Request
from workcell import errors
from workcell.errors import UnavailableError, WorkcellError

MAX_STREAMS = 1024
MAX_UNSENT_BYTES = 64 << 20
# What a guest had queued for the last service may come before its greeting.
MAX_STALE_BYTES = 64 << 20
MAX_STDERR_BYTES = 64 << 10
# Any other code is INTERNAL. UNAVAILABLE or UNAUTHENTICATED would be false of the service itself.
_ERRORS = {
    kind.code.name: kind
    for kind in WorkcellError.__subclasses__()
    if kind not in (UnavailableError, errors.UnauthenticatedError, errors.ConfigurationError)
}
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)

Reply = TypeVar("Reply")


class GuestStream:
    """One request to the guest, with bytes both ways and a result at the end."""

    def __init__(self, channel: "Channel", number: int) -> None:
        self._result: dict[str, object] | None = None
        self._channel = channel
        self._number = number
        self._error: BaseException | None = None
        self._is_closed = False
        self._frames: deque[tuple[int, bytes]] = deque()
        self._marks_seen: set[int] = set()
        self._credit = self._guest_credit = frames.WINDOW_BYTES
        self._owed = 0
        self._changed = asyncio.Event()

    async def read(self) -> tuple[int, bytes]:
        """The next frame's kind and payload. After END, `finish` gives the result."""
        while not self._frames:
            if self._error:
                raise self._error
            if self._result is not None:
                return frames.END, b""
            await self._wait()
        kind, payload = self._frames.popleft()
        self._owed += frames.cost(payload)
        if self._owed >= frames.CREDIT_STEP_BYTES:
            self._send(frames.CREDIT, self._owed.to_bytes(4))
            self._guest_credit += self._owed
            self._owed = 0
        return kind, payload

    async def finish(self, shape: type[Reply]) -> Reply:
        """The result, once it has been checked. No bytes may be left before it."""
        await self.read()
        try:
            return cast(Reply, _adapter(shape).validate_python(self._result, strict=True))
        except ValidationError:
            raise self._channel.abort(ProtocolError("a result is missing or malformed")) from None

    async def write(self, data: bytes) -> None:
        """No data is the end of the input. Raises BrokenPipeError if the stream has ended."""
        for payload in frames.split(data) or [b""]:
            while self._is_open and self._credit < frames.cost(payload):
                await self._wait()
            await self._channel.writable.wait()
            if not self._is_open:
                raise BrokenPipeError
            self._credit -= frames.cost(payload)
            self._send(frames.DATA if payload else frames.EOF, payload)

    @contextmanager
    def feeding(self, source: AsyncIterable[bytes] | None) -> Iterator[None]:
        """Sends the source meanwhile. If that fails, so does `read`, and the guest sees no EOF."""

        async def feed(source: AsyncIterable[bytes]) -> None:
            try:
                async for data in source:
                    if data:
                        await self.write(data)
                await self.write(b"")
            except Exception as error:
                self.fail(error)

        feeder = asyncio.create_task(feed(source)) if source else None
        try:
            yield
        finally:
            if feeder:
                feeder.cancel()

    def close(self) -> None:
        if not self._is_closed and self._result is None:
            self._channel.send(frames.encode(frames.CANCEL, self._number))
        self._is_closed = True
        self._frames.clear()
        self.fail(BrokenPipeError())

    def fail(self, error: BaseException) -> None:
        if self._result is None and not self._error:
            self._error = error
        self._changed.set()

    def receive(self, kind: int, payload: bytes) -> None:
        self._changed.set()
        if kind == frames.END:
            result = frames.decode_message(payload)
            if "refusal" in result:
                self.fail(_error_from(result["refusal"]))
            self._result = result
        elif kind == frames.CREDIT:
            granted = int.from_bytes(payload[:8])
            self._credit += granted
            if granted < frames.CREDIT_STEP_BYTES or self._credit > frames.WINDOW_BYTES:
                raise ProtocolError("credit came for bytes that were not sent")
        else:
            self._check_content(kind, payload)
            if not self._is_closed:
                self._frames.append((kind, payload))

    def _check_content(self, kind: int, payload: bytes) -> None:
        if kind in (frames.STARTED, frames.EOF) and kind not in self._marks_seen and not payload:
            self._marks_seen.add(kind)
        elif kind not in (frames.DATA, frames.STDERR) or not payload:
            raise ProtocolError("a frame is out of place")
        self._guest_credit -= frames.cost(payload)
        if self._guest_credit < 0:
            raise ProtocolError("more came than there was credit for")

    @property
    def _is_open(self) -> bool:
        return self._result is None and not self._error

    def _send(self, kind: int, payload: bytes) -> None:
        if self._is_open:
            self._channel.send(frames.encode(kind, self._number, payload))

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class Receiver(asyncio.Protocol):
    """What a driver connects to a guest: a plain byte stream, with its diagnostics beside it."""

    def data_received(self, data: bytes | memoryview) -> None: ...

    def stderr_received(self, data: bytes | memoryview) -> None: ...


class Channel(Receiver):
    """Always reads, so that a stalled caller can never stall the guest.

    Streams stay open when the connection ends, until the owner has learnt why and calls `fail`.
    """

    def __init__(self, *, is_new: bool) -> None:
        self.greeted = asyncio.Event()  # The guest has answered, or the connection has ended.
        self.closed = asyncio.Event()
        self.writable = asyncio.Event()
        self.writable.set()
        self.violation: ProtocolError | None = None
        self.stderr = bytearray()
        self._is_new = is_new
        self._nonce = secrets.token_bytes(16)
        self._transport: asyncio.Transport | None = None
        self._reader = frames.FrameReader()
        self._streams: dict[int, GuestStream] = {}
        self._last_number = 0
        self._error: WorkcellError | None = None
        self._stale_tail, self._stale_bytes = b"", 0

    def open(self, request: Request) -> GuestStream:
        if self._error:
            raise copy.copy(self._error)
        unsent = self._transport.get_write_buffer_size() if self._transport else 0
        if len(self._streams) >= MAX_STREAMS or unsent > MAX_UNSENT_BYTES:
            raise errors.ResourceExhaustedError(
                "SANDBOX_BUSY", "The sandbox has too many calls under way. Wait for some to end."
            )
        self._last_number += 1
        try:
            self.send(frames.encode_message(frames.OPEN, self._last_number, request))
        except frames.RpcError as error:
            raise errors.InvalidArgumentError("TOO_LARGE", str(error)) from None
        stream = self._streams[self._last_number] = GuestStream(self, self._last_number)
        return stream

    def send(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def fail(self, error: WorkcellError) -> None:
        """Ends every stream, and refuses new ones."""
        self._error = error
        self.writable.set()
        for stream in self._streams.values():
            stream.fail(copy.copy(error))

    def abort(self, violation: ProtocolError) -> ProtocolError:
        self.violation = self.violation or violation
        self.close()
        return violation

    def close(self) -> None:
        if transport := self._transport:
            self._transport = None
            transport.abort()
        for event in (self.greeted, self.closed, self.writable):
            event.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.closed.is_set():  # It was given up while the driver connected.
            self.close()
        padding = bytes(0 if self._is_new else frames.PADDING_BYTES)
        self.send(padding + frames.encode(frames.HELLO, 0, self._nonce))

    def connection_lost(self, _: Exception | None) -> None:
        self.close()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def data_received(self, data: bytes | memoryview) -> None:
        try:
            framed = data if self.greeted.is_set() else self._after_greeting(data)
            for kind, number, payload in self._reader.feed(framed):
                if number not in self._streams:
                    raise ProtocolError("a frame belongs to no stream")
                self._streams[number].receive(kind, payload)
                if kind == frames.END:
                    del self._streams[number]
        except ProtocolError as violation:
            self.abort(violation)

    def stderr_received(self, data: bytes | memoryview) -> None:
        if len(self.stderr) < MAX_STDERR_BYTES:
            self.stderr += data
        else:
            self.abort(ProtocolError("it flooded its standard error"))

    def _after_greeting(self, piece: bytes | memoryview) -> bytes:
        stale, found, rest = (self._stale_tail + piece).partition(self._nonce)
        self._stale_tail = stale[-len(self._nonce) :]
        self._stale_bytes += len(piece)
        if found:
            self.greeted.set()
        elif self._stale_bytes > MAX_STALE_BYTES:
            raise ProtocolError("it sent no greeting")
        return rest


def interrupted() -> UnavailableError:
    return UnavailableError(
        "INTERRUPTED", "The connection to the sandbox was cut. Repeat the call."
    )


def _error_from(fields: object) -> WorkcellError:
    match fields:
        case [str(code), str(reason), str(message)] if reason.isascii() and len(reason) < 64:
            return _ERRORS.get(code, WorkcellError)(reason, message)
    raise ProtocolError("an error is malformed")
