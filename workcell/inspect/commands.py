"""Runs a command as Inspect expects it to run, and turns the service's errors into Inspect's."""

import asyncio
import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from inspect_ai.util import (
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

from workcell._client.commands import Completed, abandon
from workcell._client.connection import new_id
from workcell._client.sandbox import Sandbox
from workcell.errors import UnavailableError, WorkcellError
from workcell.sandbox import v1 as pb

# The service's default ceiling on a command's output.
MAX_OUTPUT_BYTES = 256 * 1024 * 1024
HELPER_SECONDS = 600
# A helper may run as root, so nothing that it runs may come from the image's own PATH.
_HELPER_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
_GONE = ("SANDBOX_NOT_FOUND", "SANDBOX_PAUSED")


@contextmanager
def inspect_errors() -> Iterator[None]:
    try:
        yield
    except WorkcellError as error:
        if isinstance(error, UnavailableError) or error.reason in _GONE:
            raise SandboxUnavailableError(error.message) from error
        if error.reason == "BAD_USER":
            raise SandboxUserUnsupportedError(error.message) from error
        raise


async def run(sandbox: Sandbox, argv: list[str], timeout: float | None, **fields: Any) -> Completed:
    """Cancelling the call kills the command."""
    process = sandbox.process(new_id())
    try:
        with inspect_errors():
            if timeout is None:  # only a background command can have no limit
                await sandbox.start(argv, process.id, **fields)
                return await process.wait()
            # To the service, a timeout of 0 is an unset one.
            limit = max(timeout, 0.001)
            done = await sandbox.run(argv, exec_id=process.id, timeout=limit, **fields)
    except asyncio.CancelledError:
        with anyio.CancelScope(shield=True):  # Inspect's cancellation hits every await
            await abandon(process)
        raise
    # A command that met another limit on its way reports that one.
    is_late = done.exit.code and done.exit.duration.ToTimedelta().total_seconds() >= limit
    if is_late or done.exit.reason == pb.EXIT_REASON_TIMEOUT:
        message = f"Command timed out after {timeout} seconds"
        raise SandboxTimeoutError(message, output_text(done) or None, reason="command")
    return done


async def run_helper(sandbox: Sandbox, script: str, *arguments: str, **fields: Any) -> Completed:
    """Runs one of the provider's own scripts."""
    argv = ["/bin/sh", "-c", script, "sh", *arguments]
    return await run(sandbox, argv, HELPER_SECONDS, **{"cwd": "/", "env": _HELPER_ENV} | fields)


def raise_if_not_executable(done: Completed, program: str) -> None:
    """A shell's own 126, for a script that it could not run, is an ordinary result."""
    if done.exit.code == 126 and done.stderr == f"{program}: Permission denied\n".encode():
        raise PermissionError(errno.EACCES, "Permission denied", program)


def output_text(done: Completed) -> str:
    return (done.stdout + done.stderr).decode(errors="replace")
