"""A task's events from any point, with no gap and no repeat."""

from collections.abc import AsyncGenerator

from agent_service.journal.hub import Hub
from agent_service.store import Store
from agent_service.store.events import PAGE_EVENTS
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError


async def watch(
    store: Store, hub: Hub, tenant: str, task_id: str, seen: int, *, recap: bool = False
) -> AsyncGenerator[pb.Event, None]:
    # Subscribing before the first read leaves no moment in which an event could be missed.
    with hub.subscribe(task_id) as subscription:
        task = await store.tasks.get(tenant, task_id)
        if seen > task.last_sequence:
            raise InvalidArgumentError(
                "SEQUENCE_TOO_HIGH",
                f"after_sequence is {seen}, and the task's last event is {task.last_sequence}.",
            )
        if seen == task.last_sequence and task.finished_at:
            return
        if recap and not task.finished_at:  # after the read, or they would be older than `seen`
            hub.ask_for_recaps(task_id)
        stored_up_to: int = task.last_sequence
        pushed: tuple[pb.Event, int] | None = None
        while True:
            if seen < stored_up_to:
                page = await store.events.page(task_id, seen, min(stored_up_to - seen, PAGE_EVENTS))
                events = [stored.event for stored in page]
                if not events:
                    await store.tasks.get(tenant, task_id)  # raises, since it was deleted
            elif pushed:
                events, pushed = [pushed[0]] if pushed[1] == seen else [], None
            else:
                events, pushed = [], await subscription.next()
                if pushed:
                    stored_up_to = pushed[1]
                else:
                    stored_up_to = (await store.tasks.get(tenant, task_id)).last_sequence
            for event in events:
                if recap or not event.recap:  # another watcher may have asked for it
                    yield event
                seen = event.sequence or seen
                if event.HasField("finished"):
                    return
