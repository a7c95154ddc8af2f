"""Ends a task that can't be ended in the usual way, so that it can be deleted."""

from contextlib import suppress

from google.protobuf.message import DecodeError
from pydantic import ValidationError

from agent_service.journal.journal import stored
from agent_service.journal.metadata import EventMetadata
from agent_service.journal.spending import Spending, usage_from_proto, usage_to_proto
from agent_service.proto_values import usage_in
from agent_service.runner.completion import CANCELLED
from agent_service.runner.services import Services
from agent_service.store.claims import TaskClaim
from agent_service.store.events import Ending
from agent_service.telemetry.metrics import observe
from agent_service.text import valid_text
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError

_KINDS_WITH_USAGE = ("model_turn", "model_retry", "compacted", "tool_result")


def cause_of(error: Exception) -> str:
    """Other errors' messages may quote stored text, which can't be masked without the request."""
    if isinstance(error, WorkcellError):
        return error.message
    if isinstance(error, DecodeError | ValidationError):
        return f"Its stored request or journal is damaged ({type(error).__name__})."
    return f"The service's log has the cause ({type(error).__name__})."


async def abort(services: Services, claim: TaskClaim, reason: str, message: str) -> None:
    """Needs neither the request nor the state, so the result has no trace and no patch."""
    store = services.store
    task = await store.tasks.get(claim.tenant, claim.task_id)
    if task.finished_at:
        return
    result = pb.Result(status=pb.TASK_STATUS_FAILED)
    if await store.inboxes.is_cancelled(claim.task_id):
        result.status, reason = pb.TASK_STATUS_CANCELLED, CANCELLED
    result.error.reason, result.error.message = reason, services.masker.text(valid_text(message))
    with suppress(DecodeError):
        spending = Spending()
        for spent in await store.events.of_kinds(claim.task_id, _KINDS_WITH_USAGE):
            result.steps = max(result.steps, spent.model_turn.step)
            if usage := usage_in(spent):
                spending.add(usage_from_proto(usage))
        result.usage.CopyFrom(usage_to_proto(spending.total))
    event = pb.Event(
        task_id=claim.task_id,
        sequence=task.last_sequence + 1,
        finished=pb.Finished(result=result),
    )
    event.time.GetCurrentTime()
    await store.events.append(claim, stored(event, EventMetadata()), Ending(None, "", 0))
    services.hub.publish(event, after=task.last_sequence)
    observe(event, 0)
    services.janitor.wake()
