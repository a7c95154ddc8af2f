"""The services as child processes, and what each may know."""

import asyncio
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

from workcell.settings import ENV_FILE_VARIABLE

ServiceName = Literal["agent", "sandbox"]
Process = asyncio.subprocess.Process

STOP_SECONDS = 30

_FOR_SANDBOX = re.compile(
    r"PATH|HOME|USER|TMPDIR|LANG|TZ|SSH_AUTH_SOCK|LD_LIBRARY_PATH|DBUS_SESSION_BUS_ADDRESS"
    r"|(?i:(https?|all|no)_proxy)"
    r"|(LC_|XDG_|DOCKER_|SSL_|GRPC_|OTEL_|PYTHON|WORKCELL_).*"
)
_AGENT_ONLY = re.compile(r"WORKCELL_.*(API_KEY|SECRET|_URL).*")


def sandbox_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """The process that handles untrusted bytes gets no model key, nor the file that holds one."""
    return {
        name: value
        for name, value in environment.items()
        if _FOR_SANDBOX.fullmatch(name) and not _AGENT_ONLY.fullmatch(name)
    } | {ENV_FILE_VARIABLE: os.devnull}


@asynccontextmanager
async def service_process(
    service: ServiceName, *arguments: str, **options: Any
) -> AsyncIterator[Process]:
    # Without -P, a module in the current folder, which may be anyone's repository, would run here.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", f"{service}_service", *arguments),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        **options,
    )
    try:
        yield process
    finally:
        # Not `terminate`, which may reap a child that has just ended, and asyncio then warns.
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)
        try:
            await asyncio.wait_for(process.wait(), STOP_SECONDS)  # noqa: TID251 (a clean-up)
        except TimeoutError:
            process.kill()
            await process.wait()
        assert process.stdin
        process.stdin.close()


async def listening_address(process: Process) -> str | None:
    """None if the service ended instead."""
    assert process.stdout
    line = (await process.stdout.readline()).decode()
    return line.removeprefix("listening on ").strip() or None
