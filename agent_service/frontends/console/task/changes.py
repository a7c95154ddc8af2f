"""A finished task's patch: by file to read, and whole to download."""

from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response

from agent_service.frontends.console.pages import render
from agent_service.frontends.console.task import views
from agent_service.frontends.console.task.patch import FileChange, PatchReader
from agent_service.frontends.http.streams import OCTET_STREAM, Download
from workcell._server.offloading import offload
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, NotFoundError

# A longer diff, and every one that the page has no more room for, waits until it is asked for.
SHOWN_FILE_LINES = 500
SHOWN_LINES = 3000
SHOWN_CHARS = 1_000_000
LINES_A_REQUEST = 2000


async def changes(request: Request) -> Response:
    task = await _finished_task(request)
    patch = _patch(request, task)
    exact, left_out = await _files(request, patch)
    files = await _masked(request, task, exact)
    return await render(
        request,
        "task/changes.html",
        patch=patch,
        has_own_changes=bool(task.result.turn_patch.artifact_id),
        has_secrets=files != exact,
        files=files,
        files_left_out=left_out,
        shown=_shown_at_once(files),
        most_lines=SHOWN_FILE_LINES,
        turn=_turn(request),
        **views.context(request),
    )


async def file_lines(request: Request) -> Response:
    start = views.whole_number(request.query_params.get("start", "0"), "start")
    task = await _finished_task(request)
    exact, _ = await _files(request, _patch(request, task))
    files = await _masked(request, task, exact)
    file = next((file for file in files if file.anchor == request.path_params["anchor"]), None)
    if not file or not file.hunks:
        raise NotFoundError("FILE_NOT_FOUND", "The patch has no lines to show of this file.")
    return await render(
        request,
        "task/file_lines.html",
        file=file,
        start=start,
        most_lines=LINES_A_REQUEST,
        turn=_turn(request),
        **views.context(request),
    )


async def download(request: Request) -> Response:
    patch = _patch(request, await _finished_task(request))
    return Download(request.state.calls.artifact(patch.artifact_id), OCTET_STREAM)


def _turn(request: Request) -> dict[str, str]:
    """The query that asks for a follow-up's own changes, if this request has it."""
    return {"turn": "1"} if request.query_params.get("turn") else {}


async def _finished_task(request: Request) -> pb.Task:
    task = await views.get_task(request)
    if not task.HasField("result"):
        raise FailedPreconditionError("TASK_NOT_FINISHED", "It has no patch until it ends.")
    return task


def _patch(request: Request, task: pb.Task) -> pb.Patch:
    patch = task.result.turn_patch if _turn(request) else task.result.patch
    if not patch.artifact_id:
        raise NotFoundError("ARTIFACT_NOT_FOUND", "The task changed nothing, so it has no patch.")
    return patch


async def _files(request: Request, patch: pb.Patch) -> tuple[list[FileChange], int]:
    reader = PatchReader()
    async with aclosing(request.state.calls.artifact(patch.artifact_id)) as pieces:
        async for piece in pieces:
            await offload(reader.feed, piece)
    return await offload(reader.finish), reader.files_left_out


async def _masked(request: Request, task: pb.Task, files: list[FileChange]) -> list[FileChange]:
    """Only the download has to apply, so only it keeps the patch's secrets."""
    masker = await request.app.state.console.masker_of(task)
    return await offload(lambda: [file.masked(masker) for file in files])


def _shown_at_once(files: list[FileChange]) -> set[str]:
    shown, lines_left, chars_left = set(), SHOWN_LINES, SHOWN_CHARS
    for file in files:
        if file.hunks and len(file.hunks) <= chars_left:
            lines = file.hunks.count("\n") + 1
            if lines <= min(SHOWN_FILE_LINES, lines_left):
                shown.add(file.anchor)
                lines_left, chars_left = lines_left - lines, chars_left - len(file.hunks)
    return shown
