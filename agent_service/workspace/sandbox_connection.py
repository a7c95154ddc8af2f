"""The agent service's connection to one sandbox service.

Calls outlast a restart of that service. Every changing call has an id, so repeating it is safe.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass

import grpc

from agent_service.interruptions import FencedError, TaskFailedError
from agent_service.settings import AgentSettings
from workcell._common.retries import Metadata, RetryingConnection, T, is_outage
from workcell._server.gateway import propagated_headers
from workcell.errors import WorkcellError
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub

Confirm = Callable[[], Awaitable[None]]
"""Raises if the worker has lost its task."""

RETRY_SECONDS = 0.2


class SandboxLostError(Exception):
    """The container is gone, and with it the outcome of whatever ran there."""


class SidecarSilentError(SandboxLostError):
    """Another replica's sandbox service does not answer. Its containers may still be there."""


class Link:
    """The connection to one sandbox service."""

    def __init__(self, address: str, settings: AgentSettings, channel: grpc.aio.Channel) -> None:
        self.address = address
        self.channel = channel
        self.stub = SandboxServiceStub(self.channel)
        self.timeout_seconds = settings.sandbox_patience_seconds

    def watched(self, *, patient: bool = True) -> AbstractAsyncContextManager[None]:
        """Surrounds each call with its retries. A cluster gives up here on a silent service.

        Only a `patient` call waits for a shared service to restart.
        """
        return nullcontext()


@dataclass(frozen=True)
class SandboxService(RetryingConnection):
    """One sandbox service, as one tenant sees it."""

    link: Link
    credentials: Metadata
    confirm: Confirm | None

    @property
    def metadata(self) -> Metadata:
        return (*self.credentials, *propagated_headers())

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        async with self.link.watched():
            return await super().retry(attempt)

    async def before_attempt(self) -> None:
        if self.confirm:
            await self.confirm()

    async def back_off(self, error: WorkcellError, failing_seconds: float) -> None:
        if error.reason in ("SANDBOX_NOT_FOUND", "SANDBOX_PAUSED"):
            raise SandboxLostError
        if error.reason == "STALE_EPOCH":
            raise FencedError
        if not is_outage(error):
            raise error
        timeout = self.link.timeout_seconds
        if failing_seconds >= timeout:
            raise TaskFailedError(
                "SANDBOX_UNAVAILABLE",
                f"The sandbox service at {self.link.address} did not answer for {timeout:g} s "
                f"({error}). Start it, and continue the task.",
            )
        await asyncio.sleep(RETRY_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout - failing_seconds):
                await self.link.channel.channel_ready()
