"""The metrics and the last log line of tasks, and a count of the unfinished ones."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from prometheus_client import Counter, Gauge, Histogram

from agent_service.interruptions import StoreUnavailableError
from agent_service.proto_values import model_in, usage_in
from agent_service.settings import AgentSettings
from workcell._server.logs import log
from workcell._server.metrics import LIMIT_HITS, BoundedLabel, reason_label
from workcell.agent import v1 as pb

COUNT_SECONDS = 2.0
HEALTH_SECONDS = 10.0
SECONDS_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800, 3600)

_TASKS = Gauge("workcell_tasks", "Unfinished tasks in the database.", ["status"])
_OLDEST = Gauge("workcell_oldest_queued_seconds", "How long the oldest queued task has waited.")
_SLOTS = Gauge("workcell_task_slots", "Tasks that this replica can run at once.")
_QUEUE_LIMIT = Gauge("workcell_max_queued_tasks", "Tasks that may be queued.")
_ACCEPTING = Gauge("workcell_accepting_tasks", "1 while the database answers and has room.")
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
        model = model_label(model_in(event))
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


async def keep_counting(
    read_queue: Callable[[], Awaitable[pb.QueueStatus]], settings: AgentSettings
) -> None:
    _SLOTS.set(settings.max_running_tasks)
    _QUEUE_LIMIT.set(settings.max_queued_tasks)
    while True:
        with suppress(StoreUnavailableError):
            queue = await read_queue()
            for status in ("queued", "running", "waiting"):
                _TASKS.labels(status).set(getattr(queue, status))
            waited = time.time() - queue.oldest_queued_time.ToMicroseconds() / 1e6
            _OLDEST.set(max(waited, 0) if queue.queued else 0)
        await asyncio.sleep(COUNT_SECONDS)


async def keep_checking(health_problem: Callable[[], Awaitable[str]]) -> None:
    while True:
        _ACCEPTING.set(not await health_problem())
        await asyncio.sleep(HEALTH_SECONDS)


def _status_label(status: int) -> str:
    return pb.TaskStatus.Name(status).removeprefix("TASK_STATUS_").lower()  # type: ignore[arg-type]
