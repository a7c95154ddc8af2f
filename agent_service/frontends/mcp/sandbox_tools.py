"""The tools with which an MCP client keeps a sandbox, and works in it from call to call."""

import base64
import codecs
import re
import uuid
from contextlib import aclosing, suppress

from pydantic import Field

from agent_service.frontends.json_format import Json, from_json, to_json
from agent_service.frontends.mcp.tools import (
    CALL_SECONDS,
    MAX_OUTPUT_BYTES,
    InSandbox,
    Report,
    ServedTool,
    command_result,
    optional,
    short_name,
)
from agent_service.frontends.rpc import PROGRESS_CHARS, OutputDecoder, RpcClient
from agent_service.text import head_and_tail
from workcell.errors import InvalidArgumentError, WorkcellError
from workcell.sandbox import v1 as pb

LISTED_AT_ONCE = 200
MAX_IMAGES = 8
MAX_IMAGE_CHARS = 5_000_000  # of base64; models' providers refuse more
MAX_RESULTS = 16

_IMAGE_TYPES = ("image/png", "image/jpeg")
_BASE64 = re.compile(r"[A-Za-z0-9+/]+={0,2}")
_PATH = "Relative to the workspace, or absolute."


class _OfSandbox(ServedTool):
    sandbox_id: str = Field(description="From create_sandbox or list_sandboxes.")


class CreateSandbox(InSandbox):
    """Start a sandbox that keeps its files and processes from one call to the next. Safe for code
    that you don't trust. It ends after 30 idle minutes; call delete_sandbox when you are done."""

    toolchains: list[str] | None = optional(
        'Packages of conda-forge, such as "nodejs=22". For plots: ipykernel, pandas and '
        "matplotlib-base. The first use of a list takes minutes, so call again if it times out."
    )
    labels: dict[str, str] | None = optional("To find it by in list_sandboxes.")
    options: Json | None = optional('Other fields of SandboxSpec, such as {"ttl": "3600s"}.')

    async def run(self, calls: RpcClient, report: Report) -> Json:
        spec = from_json(pb.SandboxSpec, self.options or {})
        spec.MergeFrom(from_json(pb.SandboxSpec, self.model_dump(exclude={"files", "options"})))
        request = pb.CreateSandboxRequest(request_id=_new_id(), spec=spec)
        sandbox = (await calls.call("CreateSandbox", request)).sandbox
        try:
            for path, text in (self.files or {}).items():
                await WriteFile(sandbox_id=sandbox.id, path=path, text=text).run(calls, report)
        except WorkcellError:  # The caller never learns its id.
            with suppress(WorkcellError):
                await calls.call("DeleteSandbox", pb.DeleteSandboxRequest(sandbox_id=sandbox.id))
            raise
        return _summary(sandbox)


class ListSandboxes(ServedTool):
    """List your sandboxes, running and paused."""

    labels: dict[str, str] | None = optional("Only those with all of these labels.")
    page_token: str | None = optional("The next_page_token of the page before.")

    async def run(self, calls: RpcClient, report: Report) -> Json:
        request = from_json(pb.ListSandboxesRequest, self.model_dump())
        page = await calls.call("ListSandboxes", request)
        listed = [_summary(sandbox) for sandbox in page.sandboxes]
        return {"sandboxes": listed, "next_page_token": page.next_page_token}


class PauseSandbox(_OfSandbox):
    """End a sandbox's processes and keep its files, until resume_sandbox."""

    async def run(self, calls: RpcClient, report: Report) -> Json:
        request = from_json(pb.PauseSandboxRequest, self.model_dump())
        return _summary((await calls.call("PauseSandbox", request)).sandbox)


class ResumeSandbox(_OfSandbox):
    """Start a paused sandbox again, with its files, and with no processes or variables."""

    async def run(self, calls: RpcClient, report: Report) -> Json:
        request = from_json(pb.ResumeSandboxRequest, self.model_dump())
        return _summary((await calls.call("ResumeSandbox", request)).sandbox)


class DeleteSandbox(_OfSandbox):
    """End a sandbox and delete its files for good."""

    async def run(self, calls: RpcClient, report: Report) -> Json:
        await calls.call("DeleteSandbox", from_json(pb.DeleteSandboxRequest, self.model_dump()))
        return {"sandbox_id": self.sandbox_id, "state": "deleted"}


class RunInSandbox(_OfSandbox):
    """Run a shell script in one of your sandboxes. Files stay for the next call, but each script
    gets a fresh shell, so `cd` and `export` do not."""

    command: str = Field(description="A script for bash, run in the workspace.")
    stdin: str | None = optional("Its standard input.")
    timeout_seconds: float | None = Field(
        None,
        gt=0,
        description=f"After this, it is killed: {CALL_SECONDS} if unset, and never in the "
        "background. Many clients give up on a call after 60.",
    )
    background: bool = Field(
        False, description="Return at once, as for a server. Send its output to a file to read it."
    )

    async def run(self, calls: RpcClient, report: Report) -> Json:
        seconds = self.timeout_seconds or (None if self.background else CALL_SECONDS)
        fields = self.model_dump(include={"sandbox_id", "command", "background"}) | {
            "stdin_text": self.stdin,
            "timeout": seconds and f"{seconds:.3f}s",
            "exec_id": _new_id() if self.background else None,  # With none, a cancel kills it.
            "max_output_bytes": MAX_OUTPUT_BYTES,
        }
        decoder = OutputDecoder()
        async with aclosing(calls.stream("Exec", from_json(pb.ExecRequest, fields))) as replies:
            return await command_result((decoder.decode(each) async for each in replies), report)


class RunCode(_OfSandbox):
    """Run a cell of code on a Jupyter kernel in one of your sandboxes. Variables stay for the next
    call. Returns its output, the value of its last expression, and its plots as images."""

    code: str
    language: str | None = optional("One that the image has a kernel for; Python if unset.")
    context: str | None = optional("A name. Cells with another one have other variables.")
    restart: bool | None = optional("First forget the context's variables.")
    timeout_seconds: float = Field(
        CALL_SECONDS, gt=0, description="After this, it is interrupted, and the variables stay."
    )

    async def run(self, calls: RpcClient, report: Report) -> Json:
        fields = self.model_dump(exclude={"timeout_seconds"})
        fields["timeout"] = f"{self.timeout_seconds:.3f}s"
        output: dict[str, list[str]] = {"stdout": [], "stderr": []}
        results: list[pb.CodeResult] = []
        reply: Json = {}
        async with aclosing(
            calls.stream("RunCode", from_json(pb.RunCodeRequest, fields))
        ) as events:
            async for event in events:
                match kind := event.WhichOneof("event"):
                    case "stdout" | "stderr":
                        output[kind].append(text := getattr(event, kind))
                        await report(text[-PROGRESS_CHARS:])
                    case "result":
                        results.append(event.result)
                    case "error":
                        reply["error"] = {
                            name: _clipped(value, 4) if isinstance(value, str) else value
                            for name, value in to_json(event.error).items()
                        }
                    case "state_lost":
                        reply["state_lost"] = event.state_lost.message
        reply |= {name: _clipped("".join(pieces), 2) for name, pieces in output.items()}
        return reply | _shown(results)


class ReadFile(_OfSandbox):
    """Read a file of one of your sandboxes, 64 KiB at a time. It comes as `text`, or else as
    `base64`."""

    path: str = Field(description=_PATH)
    offset: int = Field(0, ge=0, description="The next_offset of the piece before.")

    async def run(self, calls: RpcClient, report: Report) -> Json:
        fields = {"max_bytes": MAX_OUTPUT_BYTES + 1, "allow_outside_workspace": True}
        request = from_json(pb.ReadFileRequest, self.model_dump() | fields)
        data = b"".join([reply.data async for reply in calls.stream("ReadFile", request)])
        is_whole, data = len(data) <= MAX_OUTPUT_BYTES, data[:MAX_OUTPUT_BYTES]
        reply: Json
        try:  # A character that the limit cuts is left for the next piece.
            text, size = codecs.utf_8_decode(data, "strict", is_whole)
            reply = {"text": text}
        except UnicodeDecodeError:
            reply, size = {"base64": base64.b64encode(data).decode()}, len(data)
        return reply if is_whole else reply | {"next_offset": self.offset + size}


class WriteFile(_OfSandbox):
    """Create or replace a file in one of your sandboxes. Give either text or base64."""

    path: str = Field(description=f"{_PATH} Missing folders are made.")
    text: str | None = optional("Its content.")
    base64: str | None = optional("Its content, if that is binary.")

    async def run(self, calls: RpcClient, report: Report) -> Json:
        if (self.text is None) == (self.base64 is None):
            raise InvalidArgumentError("BAD_REQUEST", "Give either text or base64.")
        fields = self.model_dump(include={"sandbox_id", "path"})
        fields |= {"data_text": self.text, "data": self.base64, "operation_id": _new_id()}
        request = from_json(pb.WriteFileRequest, fields | {"allow_outside_workspace": True})
        written = await calls.upload("WriteFile", request)
        return {"size_bytes": written.size_bytes, "created": written.created}


class ListFiles(_OfSandbox):
    """List a folder of one of your sandboxes."""

    path: str | None = optional(f"{_PATH} The workspace if unset.")
    page_token: str | None = optional("The next_page_token of the page before.")

    async def run(self, calls: RpcClient, report: Report) -> Json:
        fields = self.model_dump() | {"page_size": LISTED_AT_ONCE, "allow_outside_workspace": True}
        page = await calls.call("ListDirectory", from_json(pb.ListDirectoryRequest, fields))
        entries = [
            {
                "name": entry.name,
                "kind": short_name(pb.FileKind.Name(entry.kind)),
                "size_bytes": entry.size_bytes,
            }
            for entry in page.entries
        ]
        return {"entries": entries, "next_page_token": page.next_page_token}


class CreatePreview(_OfSandbox):
    """Get a URL at which your user's browser reaches a web server in one of your sandboxes. Anyone
    who has the URL can use that server until it expires."""

    port: int = Field(description="The server's port. Start it with run_in_sandbox's background.")
    ttl_seconds: int | None = Field(None, gt=0, description="How long it works; an hour if unset.")

    async def run(self, calls: RpcClient, report: Report) -> Json:
        fields = self.model_dump(exclude={"ttl_seconds"})
        fields["ttl"] = self.ttl_seconds and f"{self.ttl_seconds}s"
        request = from_json(pb.CreatePreviewRequest, fields)
        return dict(to_json(await calls.call("CreatePreview", request)))


SANDBOX_TOOLS: dict[str, type[ServedTool]] = {
    "create_sandbox": CreateSandbox,
    "list_sandboxes": ListSandboxes,
    "run_in_sandbox": RunInSandbox,
    "run_code": RunCode,
    "read_sandbox_file": ReadFile,
    "write_sandbox_file": WriteFile,
    "list_sandbox_files": ListFiles,
    "create_preview": CreatePreview,
    "pause_sandbox": PauseSandbox,
    "resume_sandbox": ResumeSandbox,
    "delete_sandbox": DeleteSandbox,
}
READING_TOOLS = (ListSandboxes, ReadFile, ListFiles)


def _new_id() -> str:
    """Over stdio, a call is repeated after an outage."""
    return uuid.uuid4().hex


def _summary(sandbox: pb.Sandbox) -> Json:
    return {
        "sandbox_id": sandbox.id,
        "state": "paused" if sandbox.state == pb.SANDBOX_STATE_PAUSED else "running",
        "image": sandbox.spec.image,
        "labels": dict(sandbox.spec.labels),
        "expire_time": to_json(sandbox.expire_time),
    }


def _clipped(text: str, sharing_with: int) -> str:
    return head_and_tail(text, MAX_OUTPUT_BYTES // sharing_with)


def _shown(results: list[pb.CodeResult]) -> Json:
    """The last results, since the cell's value is among them."""
    kept, images = results[-MAX_RESULTS:], []
    for result in kept:
        kind = next((kind for kind in _IMAGE_TYPES if kind in result.data), "")
        data = "".join(result.data.get(kind, "").split())
        # A client refuses the whole reply if the sandbox has made up an image's encoding.
        if len(data) <= MAX_IMAGE_CHARS and len(data) % 4 == 0 and _BASE64.fullmatch(data):
            images.append({"mime_type": kind, "data": data})
    texts = [_clipped(result.data.get("text/plain", ""), len(kept)) for result in kept]
    omitted = {"omitted_results": len(results) - len(kept)} if len(results) > len(kept) else {}
    return {"results": texts, "images": images[-MAX_IMAGES:], **omitted}
