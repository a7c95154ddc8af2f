"""Decides whether a patch is verified, and says why not."""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from agent_service.interruptions import TaskFailedError
from agent_service.journal.metadata import EventMetadata, Topic
from agent_service.journal.state import BASELINE
from agent_service.journal.trials import Runs, Trial
from agent_service.text import QUOTED_CHARS, head_and_tail
from agent_service.verification import checks
from agent_service.verification.baseline import require_untouched_run
from agent_service.verification.protection import describe_revert, listed
from agent_service.verification.trial import ProtectedChangeError, try_patch
from agent_service.workspace import services, setup
from agent_service.workspace.cache import misses
from agent_service.workspace.choosing import Chosen, PatchedSetupError
from agent_service.workspace.patches import PathRules
from agent_service.workspace.workspace import Workspace
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError

_USE_CREDENTIALS = (
    "A set-up that runs on the agent's changes gets no setup_secrets. Give the tokens of private "
    "registries and git hosts in `credentials` instead."
)
_CONTAINED = "It may only download, and only from the hosts that the untouched set-up uses."


class Objection(NamedTuple):
    topic: Topic
    problem: str
    """For the agent, and for the caller if this ends the task."""
    advice: str
    """For the agent."""
    remedy: str = ""
    """For the caller."""


async def verify(workspace: Workspace) -> Objection | None:
    try:
        if protected := PathRules(workspace.request).protected_among(workspace.state.files):
            raise ProtectedChangeError(set(map(unquote, protected)))
        if workspace.request.checks:
            return await _judge(workspace)
        if workspace.state.files:
            await try_patch(workspace, with_originals=False)
        return None
    except ProtectedChangeError as error:
        await workspace.revert(error.paths)
        return Objection("checks", describe_revert(workspace.request, error.paths), "Answer again.")
    except PatchedSetupError as error:
        if not _trial(workspace).patched.failed_before_checks:
            return _failed(workspace, str(error))
        return await _judge(workspace)
    except FailedPreconditionError as error:
        if error.reason != "PATCH_DOES_NOT_APPLY":
            raise
        return _failed(workspace, f"Your changes do not apply to the untouched workspace: {error}")


async def _judge(workspace: Workspace) -> Objection | None:
    await require_untouched_run(workspace)
    if not _trial(workspace).patched.is_over(len(workspace.request.checks)):
        await try_patch(workspace, with_originals=False)
    trial = _trial(workspace)
    if trial.patched.setup_failure:
        await _require_that_containment_suffices(workspace)
    if problem := _failures(trial.patched):
        return _failed(workspace, problem)
    if not trial.originals.is_over(len(trial.judgement.repeated)):
        try:
            await try_patch(workspace, with_originals=True)
        except PatchedSetupError as error:
            if not trial.originals.failed_before_checks:  # refused, so the journal has no failure
                return _failed(workspace, str(error))
    if problem := _failures(trial.originals):
        files = listed(trial.judgement.changed_tests)
        return Objection(
            "tests",
            f"The checks pass only with the changes to {files}. With the originals put back:\n"
            + problem,
            "If the goal can be met with those files as they were, undo your changes to them, and "
            "fix the code. If the goal needs them changed, answer again and say why. The caller "
            "then decides.",
            "Review those changes. To accept them, name the files in editable_paths (--editable), "
            "in a new task or one that continues this one.",
        )
    return None


def _trial(workspace: Workspace) -> Trial:
    return workspace.state.trials.get(workspace.state.trial) or Trial()


def _failures(runs: Runs) -> str:
    if runs.setup_failure:
        return setup.describe_failure(runs.setup_failure)
    if runs.service_failure:
        return services.describe_failure(runs.service_failure)
    return "\n\n".join(checks.describe_failure(each) for each in runs.checks if not each.run.passed)


def _failed(workspace: Workspace, problem: str) -> Objection:
    trial, remedies = _trial(workspace), []
    advice = [
        "Your changes are tried on a fresh copy of the workspace. The set-up runs after them, and "
        "then the checks, with no network."
    ]
    if any(check.tests.still_failing for check in trial.patched.checks):
        advice.append(
            "A check must pass whole. Fix first what you broke. If the tests that failed before "
            "are beyond your goal, say so, with give_up if you have it."
        )
    else:
        advice.append("Find the cause and fix it, then answer again.")
    if left_out := ", ".join(workspace.excluded_paths):
        advice.append(f"Ignored or made by the set-up, and so not among your changes: {left_out}")
    if any(check.tests.missing for check in trial.patched.checks):
        remedies.append("If those tests may go, name their files in editable_paths (--editable).")
    if (record := workspace.state.setup_record) and record.killed_processes:
        remedies.append(setup.KILLED_PROCESSES)
    if trial.judgement.was_contained and workspace.request.setup_secrets:
        remedies.append(_USE_CREDENTIALS)
    return Objection("checks", problem, " ".join(advice), " ".join(remedies))


async def _require_that_containment_suffices(workspace: Workspace) -> None:
    """A setup that fails when contained even on untouched files is nothing the agent can fix."""
    control = workspace.state.trials[BASELINE].patched

    async def try_contained(fresh: Chosen) -> None:
        await workspace.cache.note_miss(fresh, misses.CONTROL)
        hosts = await workspace.setup.download_hosts(fresh)
        with suppress(PatchedSetupError):
            await workspace.setup.run_contained(fresh, hosts, EventMetadata(trial=BASELINE))
        await workspace.provisioner.release(fresh.sandbox)

    has_run = (
        control.setup_failure
        or f"control-setup-{workspace.setup.command_count}" in workspace.state.keys
    )
    if workspace.setup.loses_by_containment and not has_run:
        await workspace.chooser.with_chosen("control", try_contained, offline=True)
    if failure := control.setup_failure:
        raise _cannot_be_contained(workspace.request, failure)


def _cannot_be_contained(request: pb.RunTaskRequest, failure: pb.CommandRun) -> TaskFailedError:
    cause = _USE_CREDENTIALS if request.setup_secrets else _CONTAINED
    if request.continue_task_id and request.credentials:
        cause += f" {setup.EXPIRED_TOKEN}"
    return TaskFailedError(
        "SETUP_FAILED",
        "The patch is unverified. The set-up has to run again on it, and its command "
        f"`{failure.command}` then fails whatever the patch holds. {cause}\n"
        + head_and_tail(failure.output, QUOTED_CHARS),
    )
