"""The guest's end of the channel: streams over one connection to the service."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial

from . import frames
from .frames import TYPE_CHECKING, RpcError
from .loop import Callback, Loop, Writer, nothing, read

if TYPE_CHECKING:
    from sandbox_service import messages


class Stream:
    def __init__(self, channel: Channel, number: int) -> None:
        self.on_credit: Callback = nothing
        self.on_cancel: Callback = nothing
        self.ended = False
        self._channel = channel
        self._number = number
        self._credit = frames.WINDOW_BYTES
        self._owed = 0
        self._consumer: Callable[[bytes], object] | None = None
        self._early: list[bytes] = []
        self._unsent = b""

    @property
    def has_credit(self) -> bool:
        return self._credit >= frames.CREDIT_STEP_BYTES

    def send(self, kind: int, payload: bytes = b"", *, more: bool = False) -> None:
        """With `more`, another frame or the end follows at once, and they share a write."""
        if not self.ended:
            self._credit -= frames.cost(payload)
            self._unsent += frames.encode(kind, self._number, payload)
            if not more:
                self._flush()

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
            self._unsent += frames.encode_message(frames.END, self._number, result)
            self._flush()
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

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, b""
        self._channel.writer.write(unsent)

    def _deliver(self, chunk: bytes) -> None:
        if consumer := self._consumer:
            self.attempt(lambda: consumer(chunk))
        else:
            self._early.append(chunk)


class Channel:
    """Serves one connection at a time. The first is the guest's standard input and output."""

    def __init__(self, loop: Loop, dispatch: Callable[[Stream, messages.Request], None]) -> None:
        self.streams: dict[int, Stream] = {}
        self._loop = loop
        self._dispatch = dispatch
        self._is_listening = False
        self._input: int | None = None
        self._serve(0, 1)

    def listen(self, key_hash: str) -> None:
        """From now on, a relay that has the key takes the place of the current connection."""
        from .listener import Listener

        Listener(self._loop, key_hash, lambda fd: self._serve(fd, fd))
        self._is_listening = True

    def _serve(self, input_fd: int, output_fd: int) -> None:
        self._hang_up()
        self.writer = Writer(self._loop, output_fd)
        self._input = input_fd
        self._reader = frames.FrameReader(skip_padding=True)
        os.set_blocking(input_fd, False)
        self._loop.on_readable(input_fd, partial(self._read, input_fd))

    def _hang_up(self) -> None:
        fd, self._input = self._input, None
        if fd is None:
            return
        self.writer.abandon()
        self._loop.on_readable(fd, None)
        if fd:
            os.close(fd)
        else:
            _discard_standard_streams()
        self._cancel_streams()

    def _read(self, fd: int) -> None:
        data = read(fd, frames.READ_BYTES)
        if data == b"":
            if not self._is_listening:  # No service could reach it again.
                os._exit(0)
            self._hang_up()
        for kind, number, payload in self._reader.feed(data) if data else ():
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
        self._cancel_streams()
        self.writer.clear()
        self.writer.write(nonce)

    def _cancel_streams(self) -> None:
        while self.streams:
            self.streams[max(self.streams)].cancel()


def _discard_standard_streams() -> None:
    """A platform may log them, and a traceback can quote a command or a file."""
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.close(null)
