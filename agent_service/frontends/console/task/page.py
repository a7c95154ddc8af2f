"""The task's page, and the parts of it that change with the task's status."""

import secrets
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from agent_service.frontends.console.pages import render
from agent_service.frontends.console.task import views
from workcell._server.offloading import offload
from workcell.agent import v1 as pb


async def page(request: Request) -> Response:
    parts = await _parts(request)
    started = (await views.get_event(request, 1)).started
    return await render(request, "task/page.html", started=started, **parts)


async def state(request: Request) -> Response:
    return await render(request, "task/state.html", **await _parts(request))


async def _parts(request: Request) -> dict[str, Any]:
    task = await views.get_task(request)
    if task.pending_inputs and task.clipped_artifact_id:  # nobody should approve half of a call
        event = await views.unclipped_event(request.state.calls, task.clipped_artifact_id)
        for needed in task.pending_inputs:
            if needed.call_id == event.input_needed.call_id:
                needed.CopyFrom(event.input_needed)
    return views.context(request) | {
        "task": task,
        "status": pb.TaskStatus.Name(task.status).removeprefix("TASK_STATUS_").lower(),
        "finished": task.HasField("result"),
        "changed_tests": await offload(views.changed_tests, task.result),
        "form_id": secrets.token_hex(16),
    }
