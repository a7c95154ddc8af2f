"""Runs the checks before the agent starts, to have something to compare with."""

import re
from collections.abc import Awaitable, Callable

from agent_service.interruptions import TaskFailedError
from agent_service.journal.metadata import EventMetadata
from agent_service.journal.state import BASELINE
from agent_service.text import QUOTED_CHARS, fenced, head_and_tail
from agent_service.verification.checks import check_id, run_check
from agent_service.workspace.provision import Untouched
from agent_service.workspace.services import ServiceError, start_services
from agent_service.workspace.workspace import Prepared, Workspace
from workcell._server.workdir import workdir_of
from workcell.agent import v1 as pb

MAX_BRIEFED_CHARS = 12_000
_NOT_FOUND_CODES = (126, 127)
_MISSING_RUNNER = re.compile(r": No module named (pytest|mypy|ruff|tox|nox)$|\] Error 127$", re.M)
_MISSING_FILE = re.compile(
    r"(?<!\S)(\S+): (?:No such file or directory|(?:command )?not found|Permission denied)$", re.M
)
# Only an installer writes there, and the agent's files never have them.
_INSTALLED = re.compile(r"^[/~]|(^|/)(node_modules|\.?venv|\.tox)/")


async def run_baseline(
    workspace: Workspace, on_prepared: Callable[[Prepared], Awaitable[None]]
) -> None:
    """Ends the task, before any model call, if a check can't even start.

    `on_prepared` may look at the checks' sandbox, as the agent's own may not be built for a while.
    """
    request, state = workspace.request, workspace.state
    done = state.trials[BASELINE].patched.checks

    async def try_checks(prepared: Prepared) -> None:
        sandbox = prepared.sandbox
        await on_prepared(prepared)
        for number, command in enumerate(request.checks, 1):
            key = f"{BASELINE}-check-{number}"
            check, report = await run_check(workspace, sandbox, key, command, is_patched=False)
            metadata = EventMetadata(key=key, trial=BASELINE)
            if not state.files:  # a continued task has changes already
                metadata.untouched_reports = {check_id(command): report}
            if number == len(request.checks):
                metadata.briefing = workspace.journal.masker.text(
                    _briefing([*done[: number - 1], check])
                )
                # Before the last event, or a crash in between would cost another setup.
                await _adopt_if_clean(workspace, prepared)
            await workspace.journal.append(pb.Event(check=check), metadata)
        if not state.sandbox or state.sandbox.id != sandbox.ref.id:
            await workspace.provisioner.release(sandbox)

    if len(done) < len(request.checks):
        await workspace.with_prepared("first-run", try_checks, offline=True)
    for check in done:
        if cannot_start(check.run, workdir_of(request.sandbox)):
            raise TaskFailedError(
                "CHECK_CANNOT_START",
                f"The check `{check.run.command}` can't start. Correct it, install what it needs "
                "with a set-up command, or use an image that has it.\n"
                + head_and_tail(check.run.output, QUOTED_CHARS),
            )


async def _adopt_if_clean(workspace: Workspace, prepared: Prepared) -> None:
    """If the checks left no trace, the agent can work here, and the setup need not run again."""
    if workspace.state.sandbox or workspace.request.sandbox.allowed_hosts:
        return
    if (await prepared.sandbox.snapshot()).snapshot_id == prepared.snapshot:
        await workspace.adopt(prepared)


async def require_untouched_run(workspace: Workspace) -> None:
    """The baseline is that run, unless it had an earlier task's changes, or kept no reports."""
    request, state = workspace.request, workspace.state

    async def try_checks(fresh: Untouched, _: str) -> None:
        try:
            await start_services(workspace.journal, request, fresh, EventMetadata())
        except ServiceError as error:
            raise error.as_task_failure() from None
        for number, command in enumerate(request.checks, 1):
            key = f"untouched-check-{number}"
            check, report = await run_check(
                workspace, fresh.sandbox, key, command, is_patched=False
            )
            check.with_original_tests = True
            metadata = EventMetadata(
                key=key, trial=BASELINE, untouched_reports={check_id(command): report}
            )
            await workspace.journal.append(pb.Event(check=check), metadata)
        await workspace.provisioner.release(fresh.sandbox)

    if not all(check_id(command) in state.untouched_reports for command in request.checks):
        await workspace.cache.with_set_up("untouched", try_checks, offline=True)


def cannot_start(check: pb.CommandRun, workdir: str) -> bool:
    """A missing program ends the task. A missing file of the project is for the agent to write."""
    if check.passed or not (
        check.exit_code in _NOT_FOUND_CODES or _MISSING_RUNNER.search(check.output)
    ):
        return False
    missing = [
        re.sub(f"^{re.escape(workdir)}/", "./", n) for n in _MISSING_FILE.findall(check.output)
    ]
    return not missing or not all(_is_project_file(name, check.command) for name in missing)


def _is_project_file(name: str, command: str) -> bool:
    is_path = re.search(r"/|\.[a-z]+$", name) or f"sh {name}" in command
    return bool(is_path) and not _INSTALLED.search(name)


def _briefing(checks: list[pb.Check]) -> str:
    parts = ["The checks have just run, before any change of yours."]
    for check in checks:
        outcome = "passed" if check.run.passed else "failed"
        output = head_and_tail(check.run.output.strip(), MAX_BRIEFED_CHARS // len(checks))
        printed = f", and printed:\n{fenced(output)}" if output else "."
        parts.append(f"`{check.run.command}` {outcome}{printed}")
    return "\n".join(parts)
