"""Runs the caller's checks: first on the untouched workspace, then on each patch."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator
from functools import partial
from urllib.parse import unquote_to_bytes

from agent_service.interruptions import TaskFailedError
from agent_service.sandboxes import Sandbox
from agent_service.tasks.commands import run_command
from agent_service.tasks.details import Detail
from agent_service.tasks.patches import adds_file, read_patch
from agent_service.tasks.protection import Protection, runner_settings
from agent_service.tasks.provision import QUOTED_CHARS, Prepared, command_limit
from agent_service.tasks.run import Run
from agent_service.tasks.state import BASELINE
from agent_service.tools.output import head_and_tail
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError
from workcell.sandbox import v1 as sandbox_pb

MAX_MANIFEST_BYTES = 1024 * 1024
MAX_NAMED_FILES = 20
_NOT_FOUND_CODES = (126, 127)
_MISSING_RUNNER = re.compile(r": No module named (pytest|mypy|ruff|tox|nox)$|\] Error 127$", re.M)


async def run_baseline(run: Run) -> None:
    """Ends the task, before any model call, if a check can't even start."""
    request, state = run.request, run.state

    async def try_checks(prepared: Prepared) -> None:
        before = await run.workspace.restore(prepared)  # a continued task has changes already
        await _run_checks(run, prepared.sandbox, BASELINE)
        # If the checks left no trace, the agent can work here, and the set-up need not run again.
        unchanged = (await prepared.sandbox.snapshot()).snapshot_id == before
        if unchanged and not state.sandbox and not request.sandbox.allowed_hosts:
            await run.workspace.adopt(prepared)
        else:
            await run.provisioner.release(prepared.sandbox)

    if len(state.trials[BASELINE]) < len(request.checks):
        await run.provisioner.with_prepared(BASELINE, try_checks, offline=True)
    for check in state.trials[BASELINE]:
        if check.exit_code in _NOT_FOUND_CODES or (
            not check.passed and _MISSING_RUNNER.search(check.output)
        ):
            raise TaskFailedError(
                "CHECK_CANNOT_START",
                f"The check `{check.command}` can't start. Correct it, install what it needs with "
                "a set-up command, or use an image that has it.\n"
                + head_and_tail(check.output, QUOTED_CHARS),
            )


async def verify(run: Run) -> str | None:
    """Tries the patch in a fresh sandbox. Gives what is wrong with it, if anything."""
    request, state, protection = run.request, run.state, Protection(run.request)
    trial = state.trial

    async def try_patch(prepared: Prepared) -> set[bytes]:
        forbidden = await _apply_patch(run, prepared, protection)
        if not forbidden:
            await _run_checks(run, prepared.sandbox, trial)
        await run.provisioner.release(prepared.sandbox)
        return forbidden

    forbidden = set(map(unquote_to_bytes, protection.among(state.files)))
    untried = len(state.trials.get(trial, ())) < len(request.checks)
    if not forbidden and (untried or (state.files and not request.checks)):
        try:
            forbidden = await run.provisioner.with_prepared(trial, try_patch, offline=True)
        except FailedPreconditionError as error:
            if error.reason != "PATCH_DOES_NOT_APPLY":
                raise
            return f"Your changes do not apply to the untouched workspace: {error}"
    if forbidden:
        await run.workspace.revert(forbidden)
        listed = b", ".join(sorted(forbidden)[:MAX_NAMED_FILES]).decode(errors="replace")
        return (
            f"You changed protected files, and they were put back as they were: {listed}. "
            f"Protected: {protection.describe()}."
        )
    failed = [check for check in state.trials.get(trial, ()) if not check.passed]
    return "\n\n".join(f"The check `{c.command}` failed:\n{c.output}" for c in failed) or None


async def _run_checks(run: Run, sandbox: Sandbox, trial: str) -> None:
    trials = run.state.trials
    round_number = [*trials, trial].index(trial)
    for number, command in enumerate(run.request.checks, 1):
        key = f"{trial}-check-{number}"
        execution = sandbox_pb.ExecRequest(
            exec_id=key, command=command, timeout=command_limit(run.request.check_timeout)
        )
        ran = await run_command(run.journal, sandbox, execution)
        check = pb.Check(round=round_number, run=ran.report(command))
        await run.journal.append(pb.Event(check=check), Detail(key=key, trial=trial))


async def _apply_patch(run: Run, prepared: Prepared, protection: Protection) -> set[bytes]:
    """Gives the protected files that it changes.

    The agent's commands could have forged what their own sandbox said of the patch, so this one
    is asked, before any of the patch's code runs in it.
    """
    sandbox = prepared.sandbox
    patch = partial(read_patch, run.journal, run.state.files)
    patched = await sandbox.apply_patch(prepared.base, patch, snapshot_only=True)

    async def changes(replies: AsyncIterator[sandbox_pb.DiffResponse]) -> dict[bytes, bool]:
        added: dict[bytes, bool] = {}
        async for reply in replies:
            added.setdefault(reply.path, adds_file(reply.data))
        return added

    diff = sandbox_pb.DiffRequest(from_snapshot_id=prepared.base, to_snapshot_id=patched)
    changed = await sandbox.read("Diff", diff, changes)
    name = {path: path.decode(errors="replace") for path in changed}
    forbidden = {path for path in changed if protection.covers(name[path], added=changed[path])}
    manifests = [path for path in changed if protection.covers_part_of(name[path])]
    # A new Node package has no tests to weaken, whereas pytest obeys a new tests/pyproject.toml.
    manifests = [p for p in manifests if not (changed[p] and p.endswith(b"/package.json"))]

    before = [await _runner_settings(run, sandbox, name[path], "before") for path in manifests]
    await run.workspace.restore(prepared)
    after = [await _runner_settings(run, sandbox, name[path], "after") for path in manifests]
    return forbidden | {p for p, a, b in zip(manifests, before, after, strict=True) if a != b}


async def _runner_settings(run: Run, sandbox: Sandbox, path: str, moment: str) -> object:
    """Reads with a command, whose output is remembered: after a crash, "before" is still that."""
    content = bytearray()
    request = sandbox_pb.ExecRequest(
        exec_id=f"{moment}-{hashlib.sha256(path.encode()).hexdigest()[:16]}",
        command='cat "./$MANIFEST" 2>/dev/null',
        env={"MANIFEST": path},
        max_output_bytes=MAX_MANIFEST_BYTES,
    )
    await sandbox.exec(request, lambda data, _: content.extend(data))
    return await asyncio.to_thread(runner_settings, path, bytes(content), run.request.checks)
