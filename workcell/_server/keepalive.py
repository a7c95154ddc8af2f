"""Keeps a quiet gRPC call open through a proxy, at which the caller's own pings stop.

The server's pings satisfy nginx once a reply's headers have come, and no caller sees them. Other
proxies count only messages, so a caller that knows to skip empty ones may ask for those.
"""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import Message

from workcell.errors import REFUSAL_HEADER, UnavailableError, WorkcellError, status_message

# A caller that is suspended, or held in a debugger, answers no ping and should keep its calls.
PING_TIMEOUT_MS = 3_600_000


def ping_options(seconds: float) -> list[tuple[str, int]]:
    return [
        ("grpc.keepalive_time_ms", round(seconds * 1000)),
        ("grpc.keepalive_timeout_ms", PING_TIMEOUT_MS),
        ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS),
        ("grpc.http2.max_pings_without_data", 0),
    ]


class Sender:
    """The sending half of a call, on which gRPC allows one operation at a time."""

    def __init__(self, context: Any, seconds: float, heartbeat: Message | None) -> None:
        self._context, self._seconds, self._heartbeat = context, seconds, heartbeat
        self._sending = asyncio.Lock()
        self._has_sent_headers = False
        self._timer: asyncio.TimerHandle | None = None
        self._beating: asyncio.Task[None] | None = None
        self._headers: asyncio.Future[None] | None = None

    async def aclose(self) -> None:
        if self._timer:
            self._timer.cancel()
        # With a send half done, gRPC would send the headers again, and never reply.
        if self._headers:
            await asyncio.gather(self._headers, return_exceptions=True)
        if self._beating:
            async with self._sending:
                self._beating.cancel()

    def keep_alive(self) -> None:
        """Most calls end before the first beat, and cost only a timer."""

        def begin() -> None:
            self._beating = asyncio.create_task(self._beat())

        self._timer = asyncio.get_running_loop().call_later(self._seconds, begin)

    async def confirm_caller(self) -> None:
        """gRPC ends an upload alike for a caller that finished and one that died. A send tells."""
        self._headers = asyncio.ensure_future(self._send_headers())
        try:
            await asyncio.shield(self._headers)
        except grpc.aio.BaseError:
            raise UnavailableError("CUT_OFF", "The call ended before its upload did.") from None

    async def announce(self, refusal: WorkcellError) -> None:
        """Puts it in the headers, unless those have gone."""
        header = (REFUSAL_HEADER, status_message(refusal).SerializeToString())
        self._headers = self._headers or asyncio.ensure_future(self._send_headers(header))
        with suppress(grpc.aio.BaseError):  # the caller hung up
            await asyncio.shield(self._headers)

    async def write(self, message: Message) -> None:
        async with self._sending:
            self._has_sent_headers = True
            await self._context.write(message)

    async def _send_headers(self, *headers: tuple[str, bytes]) -> None:
        async with self._sending:
            if not self._has_sent_headers:
                self._has_sent_headers = True
                await self._context.send_initial_metadata(headers)

    async def _beat(self) -> None:
        with suppress(grpc.aio.BaseError):  # the caller hung up
            await self._send_headers()
            while self._heartbeat is not None:
                await self.write(self._heartbeat)
                await asyncio.sleep(self._seconds)
