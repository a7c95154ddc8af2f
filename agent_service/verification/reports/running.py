"""Runs a check with the probes in its environment, and collects what they recorded."""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path

from agent_service.journal.test_report import TestReport
from agent_service.verification.reports.collected import read_collected
from agent_service.verification.reports.probes.limits import MAX_BYTES
from agent_service.verification.reports.probes.main import command_for
from agent_service.verification.reports.suites import clean
from agent_service.workspace.commands import CommandResult
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell import errors
from workcell._common.retries import source_of
from workcell._server.archives import tar_of
from workcell._server.offloading import offload
from workcell._server.workdir import DEFAULT_WORKDIR
from workcell.sandbox import v1 as sandbox_pb

# Its name starts with a dot, so that it outlasts a check's `rm -rf /tmp/*`.
FOLDER = "/tmp/.workcell-checks"
_VARIABLES = ("PATH", "PYTHONPATH", "NODE_OPTIONS", "WORKCELL_PROBES")
_QUOTED_BYTES = 200
# Quoted text and comments match too, so that nothing inside them is taken for an assignment.
_TOKEN = re.compile(
    r"""
      (?P<assignment>
        (?:^|[;&|(\n]) [\ \t]* (?:(?:export|env|then|do|else)\ +)? (?:\w+=[^\s'"\\;&|()]*\ +)*?
        PYTHONPATH=(?=["']?[\w./]|"?\$\{?PWD|"?\$\(pwd)
      )
    | \\. | '[^']*' | "(?:\\.|[^"\\])*" | (?<!\S)\#[^\n]* | <<.*
    """,
    re.VERBOSE | re.DOTALL,
)


class _StepFailedError(Exception):
    pass


async def run_check(
    sandbox: SandboxHandle,
    request: sandbox_pb.ExecRequest,
    run: Callable[[sandbox_pb.ExecRequest], Awaitable[CommandResult]],
    workdir: str = DEFAULT_WORKDIR,
) -> tuple[CommandResult, TestReport | None]:
    """The report is None if no known runner ran and no JUnit XML was written.

    Every step has an id that comes from the request's, so a second call only attaches.
    """
    folder = f"{FOLDER}/{hashlib.sha256(request.exec_id.encode()).hexdigest()[:16]}"
    probed = sandbox_pb.ExecRequest()
    probed.CopyFrom(request)
    try:
        await _upload_probes(sandbox, request, folder)
        probed.env.update(_variables(await _step(sandbox, request, folder, "prepare")))
    except _StepFailedError as error:
        ran = await run(probed)
        return ran, TestReport(exit_code=ran.exit.code, unreadable=str(error))

    probed.command = keep_python_probe(request.command, f"{folder}/probes/python")
    ran = await run(probed)
    try:
        packed = await _step(sandbox, request, folder, "collect")
    except _StepFailedError as error:
        return ran, TestReport(exit_code=ran.exit.code, unreadable=str(error))
    return ran, await offload(read_collected, packed, ran.exit.code, workdir)


async def _upload_probes(
    sandbox: SandboxHandle, check: sandbox_pb.ExecRequest, folder: str
) -> None:
    source = source_of(await asyncio.to_thread(_probes))
    upload = sandbox_pb.UploadArchiveRequest(
        path=folder, operation_id=f"{check.exec_id}-probes", allow_outside_workspace=True
    )
    try:
        await sandbox.upload_archive(upload, source)
    except (
        errors.ResourceExhaustedError,
        errors.PermissionDeniedError,
        errors.FailedPreconditionError,
        errors.InvalidArgumentError,
    ) as error:  # An earlier command has filled the disk, or spoilt /tmp.
        raise _StepFailedError(clean(f"{FOLDER} can't be written ({error})")) from None


@cache
def _probes() -> bytes:
    root = Path(__file__).with_name("probes")
    paths = sorted([*root.rglob("*.py"), *root.rglob("*.cjs")])
    return tar_of((str(path.relative_to(root.parent)), path.read_bytes()) for path in paths)


async def _step(
    sandbox: SandboxHandle, check: sandbox_pb.ExecRequest, folder: str, name: str
) -> bytes:
    """Runs a module of the probes, once, and gives its output."""
    request = sandbox_pb.ExecRequest(
        exec_id=f"{check.exec_id}-{name}",
        argv=command_for(name, f"{folder}/probes"),
        env=check.env,
        max_output_bytes=MAX_BYTES,
    )
    step = await sandbox.capture(request)
    if step.exit.code or step.exit.dropped_bytes:
        said = step.stderr[-_QUOTED_BYTES:].decode(errors="replace").strip().rpartition("\n")[2]
        raise _StepFailedError(clean(f"the step to {name} them failed ({said or step.exit.code})"))
    return step.stdout


def _variables(output: bytes) -> dict[str, str]:
    fields = output.decode(errors="replace").split("\0", len(_VARIABLES))
    if len(fields) != len(_VARIABLES):
        raise _StepFailedError("the step to prepare them gave no answer")
    return dict(zip(_VARIABLES, fields, strict=True))


def keep_python_probe(command: str, folder: str) -> str:
    """The one change to a check's text: `PYTHONPATH=src pytest` would drop the probe."""
    return _TOKEN.sub(lambda m: f"{m[0]}{folder}:" if m["assignment"] else m[0], command)
