"""Starts a failed task over: on the same model while it has attempts left, then on the next."""

from agent_service.interruptions import TaskFailedError
from agent_service.journal.metadata import EventMetadata
from agent_service.journal.spending import max_steps
from agent_service.request_rules import models_of
from agent_service.runner.lessons import lessons_for
from agent_service.runner.run import Run
from workcell.agent import v1 as pb

MIN_SHARE_OF_STEPS = 20
_WORTH_ANOTHER_ATTEMPT = (
    *("CHECKS_FAILED", "TESTS_CHANGED", "GAVE_UP"),
    *("STUCK", "INVALID_OUTPUT", "PATCH_TOO_LARGE", "UNRESOLVED_CONFLICTS"),
)
_WORTH_ANOTHER_MODEL = (
    *_WORTH_ANOTHER_ATTEMPT,
    *("INVALID_TOOL_CALL", "CONTEXT_OVERFLOW", "OUTPUT_TRUNCATED", "SECRET_OVERWRITTEN"),
)


async def start_over(run: Run, error: TaskFailedError) -> None:
    """Raises the error if no attempt is left that could do better."""
    if (tier := _next_tier(run, error.reason)) is None:
        raise error
    await run.check_budget()  # now, while the result can still have this attempt's patch
    await run.workspace.stop_saving()
    await run.workspace.save_if_possible()
    await run.journal.flush()
    model = models_of(run.request)[tier]
    has_strategy = run.request.model.escalation or run.request.branches > 1
    lessons = await lessons_for(model, run, error) if has_strategy else ""
    sandbox = run.workspace.current()
    started = pb.AttemptStarted(
        attempt=run.state.attempt + 1,
        previous_error=pb.TaskError(reason=error.reason, message=error.message),
        model=model or run.services.models.primary,
    )
    metadata = EventMetadata(tier=tier, briefing=lessons)
    await run.journal.append(pb.Event(attempt_started=started), metadata)
    if sandbox:
        await run.workspace.provisioner.release(sandbox)


def check_share_of_steps(run: Run) -> None:
    """A model that wanders without repeating itself must leave the next one some of the budget."""
    if _has_used_its_share(run):
        raise TaskFailedError(
            "STUCK", f"The model took its share of {_share(run)} steps, and had not finished."
        )


def _next_tier(run: Run, reason: str) -> int | None:
    tier = run.state.tier
    has_attempts = tier.attempts < run.request.attempts and not _has_used_its_share(run)
    if has_attempts and reason in _WORTH_ANOTHER_ATTEMPT:
        return tier.number
    return tier.number + 1 if _has_next_model(run) and reason in _WORTH_ANOTHER_MODEL else None


def _has_next_model(run: Run) -> bool:
    return run.state.tier.number + 1 < len(run.request.model.escalation)


def _has_used_its_share(run: Run) -> bool:
    taken = run.state.spending.steps - run.state.tier.steps_before
    return _has_next_model(run) and taken >= _share(run)


def _share(run: Run) -> int:
    """A small budget is not divided, or each model could be stopped just short of its answer."""
    request = run.request
    least = MIN_SHARE_OF_STEPS * max(request.branches, 1)
    return max(max_steps(request) // len(request.model.escalation), least)
