"""The routes of a task's page, and of the form that starts a task."""

from starlette.routing import Route

from agent_service.frontends.console.task import actions, changes, feed, page, start, step_diff

_TASK = "/console/tasks/{task_id}"

ROUTES = [
    Route("/console/tasks", start.start, methods=["POST"]),
    Route("/console/tasks/new", start.form_page),
    Route("/console/tasks/new/models", start.models),
    Route("/console/uploads", start.upload, methods=["POST"]),
    Route(_TASK, page.page),
    Route(f"{_TASK}/state", page.state),
    Route(f"{_TASK}/events", feed.events),
    Route(f"{_TASK}/events/{{sequence:int}}", feed.event_body),
    Route(f"{_TASK}/events/{{sequence:int}}/output", feed.whole_output),
    Route(f"{_TASK}/events/{{sequence}}/diff", step_diff.files),
    Route(f"{_TASK}/events/{{sequence}}/diff/lines", step_diff.file_lines),
    Route(f"{_TASK}/changes", changes.changes),
    Route(f"{_TASK}/changes/{{anchor}}", changes.file_lines),
    Route(f"{_TASK}/patch", changes.download),
    Route(f"{_TASK}/answer", actions.answer, methods=["POST"]),
    Route(f"{_TASK}/steer", actions.steer, methods=["POST"]),
    Route(f"{_TASK}/cancel", actions.cancel, methods=["POST"]),
    Route(f"{_TASK}/follow-up", actions.follow_up, methods=["POST"]),
    Route(f"{_TASK}/accept-tests", actions.accept_tests, methods=["POST"]),
]
