"""The standard streams of a program that runs in a pod by exec. They pass by the node's logs.

Each WebSocket message starts with a byte that names its stream.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing, suppress

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType

from sandbox_service.drivers.kubernetes.api import ApiServer
from sandbox_service.transport.channel import Receiver

MAX_MESSAGE_BYTES = 256 << 10
HIGH_WATER_BYTES = 1 << 20
MAX_OUTPUT_BYTES = 1 << 20
QUOTED_BYTES = 400
_STDIN = b"\0"
_STDOUT, _STDERR, _STATUS = 1, 2, 3


class ExecError(Exception):
    """The program failed or was cut off. The argument says how."""


async def stream_output(
    api: ApiServer,
    pod: str,
    container: str,
    argv: Sequence[str],
    source: AsyncIterable[bytes] | None = None,
) -> AsyncGenerator[bytes, None]:
    """The protocol can't end the input, so the program has to know where `source` ends."""
    if not (socket := await api.exec(pod, container, argv, has_input=source is not None)):
        raise ExecError("its container is not running")
    errors = status = b""
    async with socket:
        if source:
            with suppress(ClientError, ConnectionError):  # Its status says why.
                async for data in source:
                    await socket.send_bytes(_STDIN + data)
        async for stream, data in _messages(socket):
            if stream == _STDOUT:
                yield data
            elif stream == _STDERR:
                errors = (errors + data)[-QUOTED_BYTES:]
            elif stream == _STATUS:
                status = data
    ending = json.loads(status) if status else {"message": "the connection was cut"}
    if ending.get("status") != "Success":
        last_lines = errors.decode(errors="replace").strip().splitlines()[-1:]
        raise ExecError("".join(last_lines) or ending.get("message", "it failed"))


async def output_of(
    api: ApiServer,
    pod: str,
    container: str,
    argv: Sequence[str],
    seconds: float,
    source: AsyncIterable[bytes] | None = None,
) -> bytes:
    output = b""
    try:
        async with (
            asyncio.timeout(seconds),
            aclosing(stream_output(api, pod, container, argv, source)) as pieces,
        ):
            async for piece in pieces:
                if len(output := output + piece) > MAX_OUTPUT_BYTES:
                    raise ExecError("it printed too much")
    except TimeoutError:
        raise ExecError(f"it took over {seconds:g} s") from None
    return output


class ExecTransport(asyncio.Transport):
    """Joins a receiver to a program, for as long as `run` lasts. The receiver bounds its writes."""

    def __init__(self, socket: ClientWebSocketResponse, receiver: Receiver) -> None:
        super().__init__()
        self._socket = socket
        self._receiver = receiver
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._closing = asyncio.Event()
        self._is_paused = False

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._unsent += data
        self._has_unsent.set()
        if len(self._unsent) > HIGH_WATER_BYTES and not self._is_paused:
            self._is_paused = True
            self._receiver.pause_writing()

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def is_closing(self) -> bool:
        return self._closing.is_set()

    def abort(self) -> None:
        self._closing.set()

    async def run(self) -> None:
        work = (self._read(), self._send(), self._closing.wait())
        jobs: list[asyncio.Task[object]] = [asyncio.create_task(each) for each in work]
        try:
            await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._closing.set()
            for job in jobs:
                job.cancel()
            self._receiver.connection_lost(None)
            await asyncio.wait(jobs)
            await self._socket.close()

    async def _read(self) -> None:
        async for stream, data in _messages(self._socket):
            if self.is_closing():
                return
            if stream == _STDOUT:
                self._receiver.data_received(data)
            elif stream == _STDERR:
                self._receiver.stderr_received(data)

    async def _send(self) -> None:
        with suppress(ClientError, ConnectionError):
            while await self._has_unsent.wait():
                message = _STDIN + self._unsent[:MAX_MESSAGE_BYTES]
                del self._unsent[:MAX_MESSAGE_BYTES]
                if not self._unsent:
                    self._has_unsent.clear()
                await self._socket.send_bytes(message)
                if self._is_paused and len(self._unsent) <= MAX_MESSAGE_BYTES:
                    self._is_paused = False
                    self._receiver.resume_writing()


async def _messages(socket: ClientWebSocketResponse) -> AsyncGenerator[tuple[int, bytes], None]:
    async for message in socket:
        if message.type is not WSMsgType.BINARY:
            return
        if len(message.data) > 1:
            yield message.data[0], message.data[1:]
