"""The tool that runs Python on a kernel that keeps its variables."""

import base64
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from agent_service.model.image_headers import image_type
from agent_service.model.images import MAX_IMAGE_BYTES
from agent_service.model.protocol import Image
from agent_service.proto_values import duration
from agent_service.request_rules import secrets_of
from agent_service.tools.builtin.placeholders import MASK_IN_COMMAND
from agent_service.tools.builtin.shell import DEFAULT_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS
from agent_service.tools.context import ToolContext
from agent_service.tools.tool import Effect, Output, ToolError, tool
from agent_service.workspace.commands import MAX_OUTPUT_BYTES, OnOutput
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._server.masking import MASK
from workcell.errors import FailedPreconditionError
from workcell.sandbox import v1 as sandbox_pb

MAX_IMAGES = 8

_IMAGE_TYPES = ("image/png", "image/jpeg")
_TEXT_TYPES = ("text/markdown", "application/json", "text/plain", "text/html")
_REPLACED = "The sandbox has been replaced since the last cell, so its variables are gone."
_EXPIRED = (
    "This cell was started before a restart, and its kernel has ended since. Its outcome is "
    "unknown, the variables are gone, and it was not repeated."
)


async def _show_code(context: ToolContext, code: str, **_: Any) -> str:
    return code


@tool(Effect.CHANGES_SANDBOX, preview=_show_code)
async def run_code(
    context: ToolContext,
    code: Annotated[str, Field(min_length=1, description="A cell, of one line or many.")],
    timeout_seconds: Annotated[
        float,
        Field(gt=0, le=MAX_TIMEOUT_SECONDS, description="After this, the cell is interrupted."),
    ] = DEFAULT_TIMEOUT_SECONDS,
    restart: Annotated[
        bool, Field(description="First forget all variables and imported modules.")
    ] = False,
) -> Output:
    """Run Python in the workspace, as a cell of a Jupyter notebook. Returns what it prints, the
    value of its last expression, and its plots as images. Variables and imports last between
    calls, unless a result says that they are gone. So a module that you have edited since you
    imported it needs `restart`. Only files are part of your work: save what must be kept."""
    if MASK in code and secrets_of(context.request):
        raise ToolError(MASK_IN_COMMAND)
    request = sandbox_pb.RunCodeRequest(
        code=code,
        timeout=duration(timeout_seconds),
        restart=restart,
        run_id=context.key,
        max_output_bytes=MAX_OUTPUT_BYTES,
    )
    return await context.change(lambda sandbox: _run(context, sandbox, request))


async def _run(
    context: ToolContext, sandbox: SandboxHandle, request: sandbox_pb.RunCodeRequest
) -> Output:
    last = context.last_result(run_code.name)
    # A new sandbox can't know that there was a kernel in the old one.
    is_replaced = bool(last and last.sandbox_id != sandbox.ref.id and not request.restart)
    images: list[Image] = []

    async def produce(on_output: OnOutput) -> sandbox_pb.Exit:
        async def show(event: sandbox_pb.RunCodeResponse) -> None:
            is_stderr = event.WhichOneof("event") not in ("stdout", "result")
            await on_output(_text_of(event, images).encode(), is_stderr)

        if is_replaced:
            await on_output(f"[{_REPLACED}]\n".encode(), True)
        try:
            await sandbox.run_code(request, show)
        except FailedPreconditionError as error:
            if error.reason != "OUTPUT_EXPIRED":
                raise
            await on_output(f"[{_EXPIRED}]\n".encode(), True)  # and it may have changed files
        return sandbox_pb.Exit()

    ran = await context.gather_output(produce)
    return Output(ran.output.removesuffix("\n") or "[no output]", tuple(images))


def _text_of(event: sandbox_pb.RunCodeResponse, images: list[Image]) -> str:
    """Adds an event's image to `images`."""
    match event.WhichOneof("event"):
        case "result":
            return f"{_describe(dict(event.result.data), images)}\n"
        case "state_lost":
            return f"[{event.state_lost.message}]\n"
        case "error":
            error = event.error
            if error.reason == sandbox_pb.CODE_ERROR_REASON_EXCEPTION:
                return f"{error.traceback.strip() or f'{error.name}: {error.message}'}\n"
            return f"{error.traceback}\n[{error.message}]\n".lstrip()
    return event.stdout or event.stderr


def _describe(forms: dict[str, str], images: list[Image]) -> str:
    if encoded := next(filter(None, map(forms.get, _IMAGE_TYPES)), None):
        with suppress(ValueError):
            data = base64.b64decode(encoded)
            kind = image_type(data)
            if kind and len(data) <= MAX_IMAGE_BYTES and len(images) < MAX_IMAGES:
                images.append(Image(kind, data))
                return f"[image {len(images)}]"
        return f"[an image was left out: a cell can show {MAX_IMAGES}, as PNG or JPEG]"
    shown = next(filter(None, map(forms.get, _TEXT_TYPES)), None)
    return shown or f"[a result of type {', '.join(forms)} was left out]"
