"""Stored tasks, with no more in them than dispatch needs."""

from agent_service.store.events import Ending, StoredEvent
from agent_service.store.tasks import NewTask
from workcell.agent import v1 as pb


async def create(store, task_id, tenant="tenant"):
    started = StoredEvent(pb.Event(task_id=task_id, sequence=1, started={"goal": "Go."}), b"{}")
    request = pb.RunTaskRequest(goal="Go.")
    await store.tasks.create(NewTask(task_id, tenant, request, "", False, {}, started, (), 0))


async def finish(store, claim, kept_sandbox_id="", keep_until=0):
    finished = {"result": {"status": pb.TASK_STATUS_SUCCEEDED}}
    last = StoredEvent(pb.Event(task_id=claim.task_id, sequence=2, finished=finished), b"{}")
    await store.events.append(claim, last, Ending(None, kept_sandbox_id, keep_until))
