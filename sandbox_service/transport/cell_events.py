"""Sends a cell to a sandbox's kernel server, and reads its events, taking every byte as hostile.

`kernel_server/cell.py` describes the format. It has no nesting, so it is cheap to parse.
"""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import suppress

from sandbox_service.transport.channel import GuestStream
from workcell import errors
from workcell.sandbox import v1 as pb

MAX_HEAD_BYTES = 1024
MAX_EVENT_BYTES = 4_100_000
EVENT_COST_BYTES = 64

_HEAD = re.compile(rb"([a-z_]+)((?: \d{1,8})*)\n")
_REFUSALS = {
    "NO_KERNEL": errors.FailedPreconditionError,
    "KERNEL_FAILED": errors.FailedPreconditionError,
    "OUTPUT_EXPIRED": errors.FailedPreconditionError,
    "RUN_ID_IN_USE": errors.AlreadyExistsError,
    "TOO_MANY_CONTEXTS": errors.ResourceExhaustedError,
    "SANDBOX_BUSY": errors.ResourceExhaustedError,
}
# Each one's reason, and whether the kernel has ended.
_FAILURES = {
    "exception": (pb.CODE_ERROR_REASON_EXCEPTION, False),
    "timeout": (pb.CODE_ERROR_REASON_TIMEOUT, False),
    "interrupted": (pb.CODE_ERROR_REASON_INTERRUPTED, False),
    "killed": (pb.CODE_ERROR_REASON_TIMEOUT, True),
    "died": (pb.CODE_ERROR_REASON_KERNEL_DIED, True),
}
_SERVER_DIED = (
    "The sandbox's kernels were killed, as happens at its memory limit. The variables are gone."
)


class NoServerError(Exception):
    """No kernel server took the cell, so it has not run."""


async def send_cell(
    stream: GuestStream, request: bytes, max_bytes: int, quiet_seconds: float
) -> AsyncGenerator[pb.RunCodeResponse, None]:
    """The stream is a new connection to the server's port."""
    reader = _Reader(stream, max_bytes, quiet_seconds)
    try:
        # With no end of input, which the server takes for hanging up. A read tells why it failed.
        with suppress(BrokenPipeError, TimeoutError):
            async with asyncio.timeout(quiet_seconds):
                await stream.write(request)
        await stream.read()
        if await reader.event() != ("received", []):
            raise _broken("sent nonsense")
    except EOFError:  # It was being killed.
        raise NoServerError from None
    except errors.FailedPreconditionError as error:
        if error.reason == "PORT_CLOSED":
            raise NoServerError from None
        raise
    try:
        while (event := await reader.event())[0] != "end":
            yield _response(*event)
    except EOFError:
        yield _response("died", ["KernelDied", _SERVER_DIED, ""])


class _Reader:
    def __init__(self, stream: GuestStream, max_bytes: int, quiet_seconds: float) -> None:
        self._stream = stream
        self._room = max_bytes
        self._quiet_seconds = quiet_seconds
        self._buffer = bytearray()

    async def event(self) -> tuple[str, list[str]]:
        while (end := self._buffer.find(b"\n", 0, MAX_HEAD_BYTES)) < 0:
            if len(self._buffer) >= MAX_HEAD_BYTES:
                raise _broken("sent nonsense")
            await self._fill()
        if not (head := _HEAD.fullmatch(await self._take(end + 1))):
            raise _broken("sent nonsense")
        sizes = [int(size) for size in head[2].split()]
        self._room -= end + sum(sizes) + EVENT_COST_BYTES
        if sum(sizes) > MAX_EVENT_BYTES or self._room < 0:
            raise _broken("sent too much")
        return head[1].decode(), [(await self._take(n)).decode(errors="replace") for n in sizes]

    async def _take(self, size: int) -> bytearray:
        while len(self._buffer) < size:
            await self._fill()
        taken = self._buffer[:size]
        del self._buffer[:size]
        return taken

    async def _fill(self) -> None:
        try:
            async with asyncio.timeout(self._quiet_seconds):
                _, data = await self._stream.read()
        except TimeoutError:
            raise _broken("stopped answering") from None
        if not data:
            raise EOFError
        self._buffer += data


def _response(kind: str, fields: list[str]) -> pb.RunCodeResponse:
    match kind, fields:
        case "stdout", [text]:
            return pb.RunCodeResponse(stdout=text)
        case "stderr", [text]:
            return pb.RunCodeResponse(stderr=text)
        case "value" | "display", _ if len(fields) % 2 == 0:
            data = dict(zip(fields[::2], fields[1::2], strict=True))
            return pb.RunCodeResponse(result=pb.CodeResult(data=data, is_value=kind == "value"))
        case "state_lost", [message]:
            return pb.RunCodeResponse(state_lost=pb.StateLost(message=message))
        case "refusal", [reason, message] if reason in _REFUSALS:
            raise _REFUSALS[reason](reason, message)
        case _, [name, message, traceback] if kind in _FAILURES:
            error = pb.CodeError(name=name, message=message, traceback=traceback)
            error.reason, error.state_lost = _FAILURES[kind]
            return pb.RunCodeResponse(error=error)
    raise _broken("sent nonsense")


def _broken(fault: str) -> errors.WorkcellError:
    return errors.FailedPreconditionError(
        "KERNEL_FAILED",
        f"The sandbox's kernel server {fault}. Kill the sandbox's processes with Signal, and the "
        "next call starts a new one.",
    )
