"""A sandbox's commands: their requests, their input, and a handle on one that runs."""

import asyncio
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import grpc

from workcell._client.connection import build, new_id
from workcell._client.content import Input, in_memory, pieces_of
from workcell._client.sandbox_connection import SandboxConnection
from workcell.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from workcell.sandbox import v1 as pb

# Half of what one message may have. More input than this is streamed.
MAX_INLINE_BYTES = 16 * 1024 * 1024
# A background command's output has no limit of its own.
MAX_AWAITED_BYTES = 256 * 1024 * 1024
START_POLL_SECONDS = 0.01
ABANDON_SECONDS = 2.0
SIGTERM, SIGKILL = 15, 9  # Linux's, whatever the caller's system is

# A string is a shell script, and a sequence is a program with its arguments.
Command = str | Sequence[str]


@dataclass(frozen=True)
class Completed:
    stdout: bytes
    stderr: bytes
    exit: pb.Exit


@dataclass(frozen=True)
class Process:
    """A command with an exec_id, which may still be running."""

    client: SandboxConnection
    sandbox_id: str
    id: str

    def stream(self, offset: int = 0) -> AsyncGenerator[pb.ExecResponse]:
        """Yields its output from that byte on, and then its exit."""
        request = pb.ExecRequest(sandbox_id=self.sandbox_id, exec_id=self.id, offset=offset)
        return self.client.exec(self.client.stub.Exec, request)

    async def wait(self) -> Completed:
        return await collect(self.stream(), MAX_AWAITED_BYTES)

    async def write(self, data: Input, *, operation_id: str = "") -> None:
        """Feeds a command that has `open_stdin` or a terminal. No byte arrives twice."""
        operation_id, offset = operation_id or new_id(), 0
        async with aclosing(pieces_of(data)) as pieces:
            async for piece in pieces:
                await self._write(operation_id=operation_id, offset=offset, data=piece)
                offset += len(piece)

    async def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        try:
            await self._write(operation_id=new_id(), close=True)
        except FailedPreconditionError as error:
            if error.reason != "STDIN_CLOSED":
                raise

    async def signal(self, number: int = SIGTERM) -> None:
        """It goes to all that the command started."""
        request = build(
            pb.SignalRequest, sandbox_id=self.sandbox_id, exec_id=self.id, signal=number
        )
        await self.client.call(self.client.stub.Signal, request)

    async def resize(self, rows: int, columns: int) -> None:
        size = {"rows": rows, "columns": columns}
        request = build(
            pb.ResizeTerminalRequest, sandbox_id=self.sandbox_id, exec_id=self.id, size=size
        )
        await self.client.call(self.client.stub.ResizeTerminal, request)

    async def _write(self, **fields: Any) -> None:
        request = pb.WriteStdinRequest(sandbox_id=self.sandbox_id, exec_id=self.id, **fields)
        await self.client.call(self.client.stub.WriteStdin, request)


def exec_request(command: Command, **fields: Any) -> pb.ExecRequest:
    if not command:  # The service would take it for a request to attach.
        raise InvalidArgumentError("BAD_COMMAND", "The command is empty. Give a script or argv.")
    fields["command" if isinstance(command, str) else "argv"] = command
    return build(pb.ExecRequest, **fields)


def inline(stdin: Input) -> bytes | None:
    """The input, if it can go in the request."""
    data = in_memory(stdin)
    return data if data is not None and len(data) <= MAX_INLINE_BYTES else None


async def execute(
    client: SandboxConnection, request: pb.ExecRequest, stdin: Input
) -> AsyncGenerator[pb.ExecResponse]:
    if (data := inline(stdin)) is not None:
        request.stdin = data
        replies = client.exec(client.stub.Exec, request)
    else:
        replies = _with_streamed_input(client, request, stdin)
    async with aclosing(replies):
        async for reply in replies:
            yield reply


async def _with_streamed_input(
    client: SandboxConnection, request: pb.ExecRequest, stdin: Input
) -> AsyncGenerator[pb.ExecResponse]:
    stays_open = request.open_stdin or request.HasField("terminal")
    request.open_stdin = True
    process = Process(client, request.sandbox_id, request.exec_id)
    failures: list[Exception] = []

    async def feed() -> None:
        try:
            await _feed(process, stdin, stays_open)
        except Exception as error:
            failures.append(error)
            await abandon(process)  # or it would wait for the rest

    feeding = asyncio.create_task(feed())
    try:
        async with aclosing(client.exec(client.stub.Exec, request)) as replies:
            async for reply in replies:
                if reply.HasField("started"):
                    await feeding
                if failures:
                    raise failures[0]
                yield reply
    finally:
        feeding.cancel()


async def _feed(process: Process, stdin: Input, stays_open: bool) -> None:
    try:
        await _until_started(process)
        await process.write(stdin, operation_id="stdin")  # the same for a repeated exec_id
        if not stays_open:
            await process.close_stdin()
    except FailedPreconditionError as error:
        # As in a shell's pipe, a command may end before it has read everything.
        if error.reason != "STDIN_CLOSED":
            raise


async def _until_started(process: Process) -> None:
    """A foreground command's stream says nothing until it has output. Its end cancels this."""
    request = pb.ExecRequest(sandbox_id=process.sandbox_id, exec_id=process.id, background=True)
    while True:
        try:
            async for _ in process.client.exec(process.client.stub.Exec, request):
                pass
            return
        except NotFoundError as error:
            if error.reason != "EXEC_NOT_FOUND":
                raise
        await asyncio.sleep(START_POLL_SECONDS)


async def abandon(process: Process) -> None:
    """Kills a command that nobody will read. If this one try fails, its timeout ends it."""
    client = process.client
    request = pb.SignalRequest(sandbox_id=process.sandbox_id, exec_id=process.id, signal=SIGKILL)
    with suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
        await client.stub.Signal(request, metadata=client.metadata, timeout=ABANDON_SECONDS)


async def collect(replies: AsyncGenerator[pb.ExecResponse], room: float = math.inf) -> Completed:
    received = []
    async with aclosing(replies):
        async for reply in replies:
            received.append(reply)
            if (room := room - len(reply.stdout) - len(reply.stderr)) < 0:
                raise ResourceExhaustedError(
                    "OUTPUT_TOO_LARGE",
                    "The output is too long to hold in memory. Read it with `stream`.",
                )
    if not received or not received[-1].HasField("exit"):
        raise UnavailableError("NO_EXIT", "The call ended before the command did.")
    return Completed(
        b"".join(reply.stdout for reply in received),
        b"".join(reply.stderr for reply in received),
        received[-1].exit,
    )
