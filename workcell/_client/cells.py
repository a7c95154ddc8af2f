"""A cell of code: its events, and what they add up to."""

import base64
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass

import grpc

from workcell._client.commands import ABANDON_SECONDS
from workcell._client.sandbox_connection import SandboxConnection
from workcell.sandbox import v1 as pb


@dataclass(frozen=True)
class Cell:
    stdout: str
    stderr: str
    results: list[pb.CodeResult]
    """Its value and all that it displayed, each by MIME type."""
    error: pb.CodeError | None
    state_lost: str
    """Why the variables of earlier cells were gone when this one began; empty if they were not."""

    @property
    def text(self) -> str | None:
        """The value of its last expression, as the kernel prints it."""
        return next((each.data.get("text/plain") for each in self.results if each.is_value), None)

    @property
    def images(self) -> list[bytes]:
        """The PNG images that it displayed, such as plots."""
        forms = (result.data for result in self.results)
        return [base64.b64decode(data["image/png"]) for data in forms if "image/png" in data]


async def cell_events(
    client: SandboxConnection, request: pb.RunCodeRequest
) -> AsyncGenerator[pb.RunCodeResponse]:
    """Yields each event once, however often it must attach again."""
    resumed = client.resume(lambda: client.replies(client.stub.RunCode, request))
    async with aclosing(resumed) as events:
        async for event in events:
            request.offset += 1
            yield event


async def abandon_cell(client: SandboxConnection, sandbox_id: str, run_id: str) -> None:
    """Interrupts a cell that nobody will read. If this one try fails, its timeout ends it."""
    request = pb.InterruptCodeRequest(sandbox_id=sandbox_id, run_id=run_id)
    with suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
        await client.stub.InterruptCode(request, metadata=client.metadata, timeout=ABANDON_SECONDS)


async def collect_cell(events: AsyncIterator[pb.RunCodeResponse]) -> Cell:
    received = [event async for event in events]
    return Cell(
        stdout="".join(event.stdout for event in received),
        stderr="".join(event.stderr for event in received),
        results=[event.result for event in received if event.HasField("result")],
        error=next((event.error for event in received if event.HasField("error")), None),
        state_lost="".join(event.state_lost.message for event in received),
    )
