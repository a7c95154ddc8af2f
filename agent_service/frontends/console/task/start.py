"""The form that starts a task, and the upload of its workspace."""

import secrets
from collections.abc import AsyncGenerator

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agent_service.frontends.console.pages import redirect, render, url
from agent_service.frontends.console.task.forms import Form
from agent_service.frontends.http.middleware import body_pieces
from agent_service.journal import spending
from agent_service.request_rules import require
from workcell._common.folder_rules import LEFT_OUT, MAX_FOLDER_BYTES
from workcell.agent import v1 as pb

SUGGESTED_MODELS = 500

_MODES = {
    "auto": pb.PERMISSION_MODE_AUTO,
    "ask": pb.PERMISSION_MODE_ASK,
    "plan": pb.PERMISSION_MODE_PLAN,
    "read-only": pb.PERMISSION_MODE_READ_ONLY,
}


async def form_page(request: Request) -> Response:
    return await render(
        request,
        "task/new.html",
        form_id=secrets.token_hex(16),
        left_out=LEFT_OUT,
        max_folder_bytes=MAX_FOLDER_BYTES,
        default_cost=spending.DEFAULT_MAX_COST_USD,
        default_steps=spending.DEFAULT_MAX_STEPS,
        default_minutes=spending.DEFAULT_MAX_SECONDS / 60,
    )


async def models(request: Request) -> Response:
    """Apart from the form, which must not wait for a provider that is slow or away."""
    asked = pb.ListModelsRequest(page_size=SUGGESTED_MODELS)
    listed = await request.state.calls.call("ListModels", asked)
    names = [model.name for model in listed.models]
    return JSONResponse({"primary": listed.defaults.primary, "names": names})


async def upload(request: Request) -> Response:
    async def pieces() -> AsyncGenerator[pb.UploadArtifactRequest, None]:
        async for piece in body_pieces(request):
            yield pb.UploadArtifactRequest(data=piece)

    stored = await request.state.calls.call("UploadArtifact", pieces())
    return JSONResponse({"artifactId": stored.artifact_id})


async def start(request: Request) -> Response:
    task = await request.state.calls.start(_task_request(await Form.of(request)))
    return redirect(url(request, f"/console/tasks/{task.id}"))


def _task_request(form: Form) -> pb.RunTaskRequest:
    require(form.text("mode") in _MODES, "Choose a mode.")
    workspace = _workspace(form)
    detects_setup = bool(workspace and form.text("detect_setup"))
    asked = pb.RunTaskRequest(
        request_id=form.request_id,
        goal=form.text("goal"),
        workspace=workspace,
        checks=form.lines("checks"),
        setup=form.lines("setup"),
        detect_setup=detects_setup,
        setup_allowed_hosts=["*"] if detects_setup or form.lines("setup") else [],
        editable_paths=form.lines("editable_paths"),
        protected_paths=form.lines("protected_paths"),
        permission_mode=_MODES[form.text("mode")],
        branches=form.count("branches", "The number of branches"),
        model=pb.ModelOptions(primary=form.text("model")),
        budget=pb.Budget(
            max_steps=form.count("max_steps", "The limit on steps"),
            max_cost_usd=form.amount("max_cost_usd", "The limit on cost"),
        ),
    )
    if minutes := form.count("max_minutes", "The limit on time"):
        asked.budget.max_duration.FromSeconds(minutes * 60)
    return asked


def _workspace(form: Form) -> pb.Workspace | None:
    match form.text("source"):
        case "git":
            require(form.text("git_url"), "Give the repository's URL.")
            git = pb.GitSource(
                url=form.text("git_url"),
                ref=form.text("git_ref"),
                credential=form.text("git_credential"),
            )
            return pb.Workspace(git=git)
        case "folder" | "archive" as source:
            require(form.text("artifact_id"), f"Choose the {source} to upload.")
            return pb.Workspace(artifact_id=form.text("artifact_id"))
    return None
