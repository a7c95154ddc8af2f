"""The RPCs that run code on a Jupyter kernel, through the kernel server in the sandbox."""

import hashlib
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from sandbox_service import messages, metrics
from sandbox_service.api import commands
from sandbox_service.guest import layout
from sandbox_service.instance import Instance
from sandbox_service.kernel_server.kernel import INTERRUPT_GRACE_SECONDS, START_SECONDS
from sandbox_service.kernel_server.script import SCRIPT
from sandbox_service.kernel_server.server import EXIT_NO_KERNEL, KEY_VARIABLE
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.launcher import Lease
from sandbox_service.lifecycle.registry import SandboxRegistry
from sandbox_service.settings import MIB, SandboxSettings
from sandbox_service.transport.cell_events import NoServerError, send_cell
from workcell._server.auth import Caller
from workcell._server.workdir import workdir_of
from workcell.errors import FailedPreconditionError, InvalidArgumentError
from workcell.sandbox import v1 as pb

MAX_CODE_BYTES = MIB
MAX_OUTPUT_BYTES = 16 * MIB
# An error, and the notes on what was dropped, come on top of a cell's output.
OUTPUT_SLACK_BYTES = MIB
# Past a cell's timeout, the server gets this long for a kernel's start and its end.
ANSWER_SLACK_SECONDS = START_SECONDS + 2 * INTERRUPT_GRACE_SECONDS
INTERRUPT_SECONDS = 30
MAX_START_OUTPUT_BYTES = 8192
QUOTED_CHARS = 400

_PORT = layout.KERNEL_SERVER_PORT
_NAME = re.compile(r"[A-Za-z0-9_.-]{0,64}")
_LANGUAGE = re.compile(r"[A-Za-z0-9_.+#-]{0,64}")
_NAMES_OF_PYTHON = ("", "py", "python", "python3")
# The default image has an ipykernel for its own Python, which would be the wrong one for another.
_START_SERVER = f"""
python=$(command -v python3 || command -v python) || exit {EXIT_NO_KERNEL}
[ "$python" = /usr/bin/python3 ] && [ -x /opt/jupyter/bin/python ] && python=/opt/jupyter/bin/python
exec "$python" - "$@"
"""


class CodeApi:
    def __init__(
        self, registry: SandboxRegistry, instance: Instance, settings: SandboxSettings
    ) -> None:
        self._registry = registry
        self._instance = instance
        self._settings = settings

    async def run_code(
        self, request: pb.RunCodeRequest, caller: Caller
    ) -> AsyncIterator[pb.RunCodeResponse]:
        cell = _cell(request, self._settings)
        lease = await self._registry.find(request.sandbox_id, caller)
        cell["key"] = self._key_of(lease)
        quiet_seconds = cell["timeout"] + ANSWER_SLACK_SECONDS
        for is_first_try in (True, False):
            try:
                async with aclosing(_send(lease, cell, request.epoch, quiet_seconds)) as events:
                    async for event in events:
                        yield event
                return
            except NoServerError:
                if not is_first_try:
                    raise _not_started(f"it stopped, or another program has port {_PORT}") from None
            await self._start_server(lease, cell["key"], request.epoch)

    async def interrupt_code(
        self, request: pb.InterruptCodeRequest, caller: Caller
    ) -> pb.InterruptCodeResponse:
        order = _kernel_of(request) | {"interrupt": True, "id": _id_of(request)}
        lease = await self._registry.find(request.sandbox_id, caller)
        order["key"] = self._key_of(lease)
        with suppress(NoServerError):  # Then no cell runs.
            async with aclosing(_send(lease, order, request.epoch, INTERRUPT_SECONDS)) as events:
                await anext(events, None)
        return pb.InterruptCodeResponse()

    def _key_of(self, lease: Lease) -> str:
        """Any user in the sandbox can reach the server's port."""
        return self._instance.sign(f"kernels of {lease.sandbox.id}")

    async def _start_server(self, lease: Lease, key: str, epoch: int) -> None:
        arguments = [str(_PORT), layout.KERNELS, workdir_of(lease.claim.spec)]
        settings = self._settings
        request = pb.ExecRequest(
            sandbox_id=lease.sandbox.id,
            argv=["sh", "-c", _START_SERVER, "sh", *arguments],
            cwd="/",  # or it would import the workspace's own `json.py`
            env={KEY_VARIABLE: key},
            stdin=SCRIPT,
            epoch=epoch,
            max_output_bytes=min(MAX_START_OUTPUT_BYTES, settings.max_output_bytes),
        )
        async with aclosing(commands.run_request(lease, request, settings)) as stream:
            replies = [reply async for reply in stream]
        ending = replies[-1].exit
        if ending.code == EXIT_NO_KERNEL:
            raise FailedPreconditionError(
                "NO_KERNEL",
                "This sandbox's Python has no ipykernel, or it has no Python. Use the default "
                "image, add `ipykernel` to the spec's toolchains, or `pip install ipykernel`.",
            )
        if ending.code:
            said = b"".join(reply.stderr for reply in replies).decode(errors="replace").split()
            reason = pb.ExitReason.Name(ending.reason)
            raise _not_started(f"{' '.join(said)[-QUOTED_CHARS:]} ({reason})".strip())


async def _send(
    lease: Lease, request: dict[str, Any], epoch: int, quiet_seconds: float
) -> AsyncGenerator[pb.RunCodeResponse, None]:
    connect = messages.Connect(op="connect", port=_PORT, epoch=epoch)
    line = json.dumps(request, ensure_ascii=False).encode() + b"\n"
    most = MAX_OUTPUT_BYTES + OUTPUT_SLACK_BYTES
    with lease.sandbox.call(connect) as stream:
        async with aclosing(send_cell(stream, line, most, quiet_seconds)) as events:
            async for event in events:
                if event.error.reason == pb.CODE_ERROR_REASON_TIMEOUT:
                    metrics.note_limit_hit(lease.sandbox.id, "TIMEOUT")
                yield event


def _cell(request: pb.RunCodeRequest, settings: SandboxSettings) -> dict[str, Any]:
    """The request as the kernel server takes it."""
    _check(request)
    what = {
        "code": request.code.removeprefix("\ufeff"),
        **_kernel_of(request),
        "restart": request.restart,
    }
    timeout, default = specs.seconds(request.timeout), commands.DEFAULT_TIMEOUT_SECONDS
    cap = "max_output_bytes"
    return what | {
        "id": _id_of(request),
        "fingerprint": request.run_id and _digest(what),
        "offset": request.offset,
        "timeout": specs.bounded("timeout", timeout, default, settings, "max_timeout_seconds"),
        cap: int(specs.bounded(cap, request.max_output_bytes, MAX_OUTPUT_BYTES, settings, cap)),
    }


def _check(request: pb.RunCodeRequest) -> None:
    if len(request.code.encode()) > MAX_CODE_BYTES:
        raise InvalidArgumentError(
            "TOO_LARGE", f"code is over {MAX_CODE_BYTES:,} bytes. Put the data in a file."
        )
    if request.offset and not request.run_id:
        raise InvalidArgumentError("BAD_CELL", "offset needs a run_id.")
    if request.max_output_bytes > MAX_OUTPUT_BYTES:
        raise InvalidArgumentError(
            "BAD_CELL", f"max_output_bytes is at most {MAX_OUTPUT_BYTES:,}. Write more to a file."
        )


def _kernel_of(request: pb.RunCodeRequest | pb.InterruptCodeRequest) -> dict[str, Any]:
    if not _NAME.fullmatch(request.context):
        raise InvalidArgumentError("BAD_CELL", "context takes up to 64 letters, digits and `._-`.")
    if not _LANGUAGE.fullmatch(request.language):
        raise InvalidArgumentError("BAD_CELL", "language is a name, such as python.")
    language = request.language.lower()
    return {
        "language": "python" if language in _NAMES_OF_PYTHON else language,
        "context": request.context or "default",
    }


def _id_of(request: pb.RunCodeRequest | pb.InterruptCodeRequest) -> str:
    """With the sandbox's id, so that a fork starts with no run_id in use."""
    commands.check_id("run_id", request.run_id)
    return request.run_id and _digest([request.sandbox_id, request.run_id])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _not_started(cause: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        "KERNEL_FAILED",
        f"The sandbox's kernel server did not start: {cause}. Check its Python and its limits.",
    )
