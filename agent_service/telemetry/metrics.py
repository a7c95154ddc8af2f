"""The metrics and the last log line of tasks, and a count of the unfinished ones."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from prometheus_client import Counter, Gauge, Histogram

from agent_service.interruptions import StoreUnavailableError
from agent_service.proto_values import usage_in
from workcell._server.logs import log
from workcell._server.metrics import LIMIT_HITS, BoundedLabel, reason_label
from workcell.agent import v1 as pb

COUNT_SECONDS = 2.0
SECONDS_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800, 3600)
_UNFINISHED = (pb.TASK_STATUS_QUEUED, pb.TASK_STATUS_RUNNING, pb.TASK_STATUS_WAITING)

_TASKS = Gauge("workcell_tasks", "Unfinished tasks in the database.", ["status"])
_FINISHED = Counter("workcell_tasks_finished", "Tasks that ended here.", ["status", "reason"])
_SECONDS = Histogram("workcell_task_seconds", "A task's running time.", buckets=SECONDS_BUCKETS)
_TOKENS = Counter("workcell_tokens", "Tokens that tasks used.", ["model", "kind"])
_COST = Counter("workcell_cost_usd", "What tasks cost, where the price is known.", ["model"])
_FAILOVERS = Counter("workcell_failovers", "Turns that went to the other model.", ["from_model"])
_SETUP_CACHE = Counter("workcell_setup_cache", "Uses of the setup cache.", ["outcome", "reason"])

model_label = BoundedLabel()


def observe(event: pb.Event, elapsed: float) -> None:
    """Hears of each event once it is stored, and never of one that is replayed."""
    retry = event.model_retry
    if usage := usage_in(event):
        model = model_label(event.model_turn.model or retry.model or event.compacted.model)
        for kind in ("prompt", "completion", "cached"):
            _TOKENS.labels(model, kind).inc(getattr(usage, f"{kind}_tokens"))
        _COST.labels(model).inc(max(0, usage.cost_usd))
    if retry.next_model not in ("", retry.model):
        _FAILOVERS.labels(model_label(retry.model)).inc()
    if event.HasField("setup_cache"):
        name = pb.SetupCacheOutcome.Name(event.setup_cache.outcome)
        outcome = name.removeprefix("SETUP_CACHE_OUTCOME_").lower()
        _SETUP_CACHE.labels(outcome, reason_label(event.setup_cache.reason)).inc()
    if event.HasField("finished"):
        result = event.finished.result
        reason = reason_label(result.error.reason)
        _FINISHED.labels(_status_label(result.status), reason).inc()
        _SECONDS.observe(elapsed)
        if reason.startswith(("MAX_", "TENANT_")):
            LIMIT_HITS.labels(reason).inc()
        _log_ending(result, elapsed)


def _log_ending(result: pb.Result, elapsed: float) -> None:
    """With no message, which can quote a command's output."""
    (log.warning if result.status == pb.TASK_STATUS_FAILED else log.info)(
        "task_finished",
        status=_status_label(result.status),
        reason=result.error.reason,
        cost_usd=result.usage.cost_usd if result.usage.HasField("cost_usd") else None,
        steps=result.steps,
        seconds=round(elapsed, 3),
    )


async def keep_counting(count_by_status: Callable[[], Awaitable[Mapping[int, int]]]) -> None:
    while True:
        with suppress(StoreUnavailableError):
            counts = await count_by_status()
            for status in _UNFINISHED:
                _TASKS.labels(_status_label(status)).set(counts.get(status, 0))
        await asyncio.sleep(COUNT_SECONDS)


def _status_label(status: int) -> str:
    return pb.TaskStatus.Name(status).removeprefix("TASK_STATUS_").lower()  # type: ignore[arg-type]
