"""A task's events as a stream of HTML, in which each piece names its place on the page.

No piece depends on an earlier event, so the stream can resume anywhere, on any replica.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response

from agent_service.frontends.console import text
from agent_service.frontends.console.pages import render, render_text
from agent_service.frontends.console.task import views
from agent_service.frontends.http.streams import OCTET_STREAM, Download, EventStream, sse_message
from agent_service.proto_values import usage_in
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError

# Older events come folded, and each fetches its output or diff when it is opened.
UNFOLDED_EVENTS = 300
BATCH_EVENTS = 250
BATCH_BYTES = 1024 * 1024
LIVE_CHARS = 8000

_STATE_CHANGES = ("input_needed", "input_answered", "finished")


async def events(request: Request) -> Response:
    seen = views.whole_number(request.headers.get("last-event-id") or "0", "Last-Event-ID")
    return EventStream(_messages(request, await views.get_task(request), seen), bytes)


async def event_body(request: Request) -> Response:
    """All that one event has to show, where the stream has folded or shortened it."""
    event = await _named_event(request)
    return await render(request, "task/event_body.html", event=event, **views.context(request))


async def whole_output(request: Request) -> Response:
    if not (artifact_id := (await _named_event(request)).tool_result.artifact_id):
        raise NotFoundError("ARTIFACT_NOT_FOUND", "This event has no more output than it shows.")
    return Download(request.state.calls.artifact(artifact_id), OCTET_STREAM)


async def _named_event(request: Request) -> pb.Event:
    sequence = request.path_params["sequence"]
    if not 1 <= sequence <= (await views.get_task(request)).last_sequence:
        raise NotFoundError("EVENT_NOT_FOUND", "The task has no event with this number.")
    return await views.get_event(request, sequence)


async def _messages(request: Request, task: pb.Task, seen: int) -> AsyncGenerator[bytes, None]:
    """The events that are stored already go in batches, and later ones as they happen."""
    asked = pb.WatchTaskRequest(task_id=task.id, after_sequence=seen, recap=True)
    batch: list[pb.Event] = []
    size = 0
    async with aclosing(request.state.calls.stream("WatchTask", asked)) as replies:
        async for reply in replies:
            event = reply.event
            if not event.sequence:
                yield _live(event)
                continue
            batch.append(event)
            size += event.ByteSize()
            is_full = len(batch) == BATCH_EVENTS or size > BATCH_BYTES
            if is_full or event.sequence >= task.last_sequence:
                yield await _stored(request, batch, task.last_sequence)
                batch, size = [], 0


async def _stored(request: Request, batch: list[pb.Event], last_at_start: int) -> bytes:
    html = await render_text(
        request,
        "task/events.html",
        events=batch,
        unfolded_from=last_at_start - UNFOLDED_EVENTS,
        lane_of=_lane_of,
        **views.context(request),
    )
    usages = [usage for event in batch if (usage := usage_in(event))]
    message = {
        "html": html,
        "step": max(event.model_turn.step for event in batch),
        "tokens": sum(usage.prompt_tokens + usage.completion_tokens for usage in usages),
        "cost": sum(usage.cost_usd for usage in usages),
        "unpriced": not all(usage.HasField("cost_usd") for usage in usages),
        "changesState": any(event.WhichOneof("kind") in _STATE_CHANGES for event in batch),
        "isCurrent": batch[-1].sequence >= last_at_start,
        "isLast": batch[-1].HasField("finished"),
    }
    return sse_message("stored", message, batch[-1].sequence)


def _live(event: pb.Event) -> bytes:
    call_id = event.tool_output.call_id
    message = {
        "slot": f"output-{text.anchor(call_id)}" if call_id else _lane_of(event),
        "text": text.plain((event.text_delta.text + event.tool_output.text)[-LIVE_CHARS:]),
        "isOutput": event.HasField("tool_output"),
        "isFirst": event.text_delta.first or event.recap,
    }
    return sse_message("live", message)


def _lane_of(event: pb.Event) -> str:
    """Each sub-agent and each branch has its own list of steps."""
    if event.parent_call_id:
        return f"agent-{text.anchor(event.parent_call_id)}"
    return f"branch-{event.branch}" if event.branch else "main"
