"""The guest's end of the channel: streams over its standard input and output."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from . import frames
from .frames import TYPE_CHECKING, RpcError
from .loop import Callback, Loop, Writer, nothing, read

if TYPE_CHECKING:
    from sandbox_service import messages


class Stream:
    def __init__(self, channel: StdioChannel, number: int) -> None:
        self.on_credit: Callback = nothing
        self.on_cancel: Callback = nothing
        self.ended = False
        self._channel = channel
        self._number = number
        self._credit = frames.WINDOW_BYTES
        self._owed = 0
        self._consumer: Callable[[bytes], object] | None = None
        self._early: list[bytes] = []

    @property
    def has_credit(self) -> bool:
        return self._credit >= frames.CREDIT_STEP_BYTES

    def send(self, kind: int, payload: bytes = b"") -> None:
        if not self.ended:
            self._credit -= frames.cost(payload)
            self._channel.writer.write(frames.encode(kind, self._number, payload))

    def consume(self, consumer: Callable[[bytes], object]) -> None:
        """Hands over each chunk of input, then b"". The consumer acknowledges what it has used."""
        self._consumer = consumer
        while self._early and not self.ended:
            self._deliver(self._early.pop(0))

    def acknowledge(self, chunk: bytes) -> None:
        self._owed += frames.cost(chunk)
        if self._owed >= frames.CREDIT_STEP_BYTES and not self.ended:
            owed, self._owed = self._owed, 0
            self._channel.writer.write(frames.encode(frames.CREDIT, self._number, owed.to_bytes(4)))

    def end(self, result: Mapping[str, object]) -> None:
        if not self.ended:
            self.ended = True
            del self._channel.streams[self._number]
            self._channel.writer.write(frames.encode_message(frames.END, self._number, result))
            self.on_credit = self.on_cancel = nothing
            self._consumer = None

    def cancel(self) -> None:
        on_cancel = self.on_cancel
        self.end({})
        on_cancel()

    def attempt(self, action: Callback) -> None:
        """Ends the stream with the error, if the action fails."""
        try:
            action()
        except RpcError as error:
            self.end(error.result)
        except Exception as error:
            self.end(RpcError("INTERNAL", "GUEST_FAILED", f"The sandbox failed: {error!r}").result)
            raise

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == frames.CANCEL:
            self.cancel()
        elif kind == frames.CREDIT:
            self._credit += int.from_bytes(payload)
            self.on_credit()
        else:
            self._deliver(payload)

    def _deliver(self, chunk: bytes) -> None:
        if consumer := self._consumer:
            self.attempt(lambda: consumer(chunk))
        else:
            self._early.append(chunk)


class StdioChannel:
    def __init__(self, loop: Loop, dispatch: Callable[[Stream, messages.Request], None]) -> None:
        self.writer = Writer(loop, 1)
        self.streams: dict[int, Stream] = {}
        self._dispatch = dispatch
        self._reader = frames.FrameReader(skip_padding=True)
        os.set_blocking(0, False)
        loop.on_readable(0, self._read)

    def _read(self) -> None:
        data = read(0, frames.MAX_PAYLOAD_BYTES)
        if data == b"":  # The engine has let go of this container, so no service can reach it.
            os._exit(0)
        for kind, number, payload in self._reader.feed(data or b""):
            if kind == frames.HELLO:
                self._greet(payload)
            elif kind == frames.OPEN:
                self._open(number, frames.decode_message(payload))
            elif stream := self.streams.get(number):
                stream.receive(kind, payload)

    def _open(self, number: int, request: messages.Request) -> None:
        stream = self.streams[number] = Stream(self, number)
        stream.attempt(lambda: self._dispatch(stream, request))

    def _greet(self, nonce: bytes) -> None:
        while self.streams:
            self.streams[max(self.streams)].cancel()
        self.writer.clear()
        self.writer.write(nonce)
