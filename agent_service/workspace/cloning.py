"""Turns a git URL into an archive, in a sandbox of its own, so the agent has no credential."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from functools import cache, partial
from importlib.resources import files
from urllib.parse import urlsplit

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.journal.metadata import EventMetadata
from agent_service.request_rules import basic_credential
from agent_service.text import QUOTED_CHARS, head_and_tail
from agent_service.workspace.commands import run_command, with_second_try
from agent_service.workspace.provision import DEFAULT_COMMAND_LIMIT, Provisioner
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.toolbox import PYTHON
from workcell._common.retries import source_of
from workcell._server.archives import tar_of
from workcell._server.credentials import MAX_CREDENTIALS, parse_credentials
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

_PACKAGES = ("agent_service.workspace.fetching", "workcell._common.history")
_FOLDER = "/tmp/clone"


async def clone(journal: Journal, provisioner: Provisioner, request: pb.RunTaskRequest) -> None:
    async def keep(replies: AsyncIterator[sandbox_pb.DownloadArchiveResponse]) -> str:
        return await journal.store_artifact(reply.data async for reply in replies)

    async def fetch(sandbox: SandboxHandle) -> None:
        program = await install_program(sandbox, "clone")
        run = partial(run_command, journal, sandbox)
        ran = await with_second_try(run, _execution(request, program))
        commit = re.search(r"^([0-9a-f]{40}|[0-9a-f]{64})$", ran.output, re.MULTILINE)
        if not ran.passed or not commit:
            said = head_and_tail(ran.text(), QUOTED_CHARS)
            raise TaskFailedError("CLONE_FAILED", f"The clone failed. {said}")
        archive = await sandbox.download_archive(keep)
        cloned = pb.Event(cloned=pb.Cloned(commit=commit[0]))
        await journal.append(cloned, EventMetadata(artifact_id=archive))
        await provisioner.release(sandbox)

    spec = sandbox_pb.SandboxSpec(limits=request.sandbox.limits)
    await provisioner.with_empty("fetch", spec, fetch)


async def install_program(sandbox: SandboxHandle, module: str) -> list[str]:
    """Gives the command that runs this module of the package `fetching`."""
    upload = sandbox_pb.UploadArchiveRequest(
        path=_FOLDER, operation_id="program", allow_outside_workspace=True
    )
    await sandbox.upload_archive(upload, source_of(await asyncio.to_thread(_program)))
    main = f"import sys\nsys.path.insert(0, {_FOLDER!r})\nfrom {_PACKAGES[0]}.{module} import main"
    return [*PYTHON, "-c", f"{main}\nmain()"]


def _execution(request: pb.RunTaskRequest, program: list[str]) -> sandbox_pb.ExecRequest:
    source = request.workspace.git
    options = {
        "url": source.url,
        "ref": source.ref or "HEAD",
        "max_commits": source.max_commits,
        "no_submodules": source.no_submodules,
        "no_lfs": source.no_lfs,
    }
    return sandbox_pb.ExecRequest(
        exec_id="clone",
        argv=[*program, json.dumps(options)],
        # Nothing listens in this sandbox, so even a loopback URL is for the gate to judge.
        env={"no_proxy": "", "NO_PROXY": ""},
        # Submodules and LFS files may be on any host, and none of the repository's code runs here.
        allowed_hosts=["*"],
        credentials=_credentials(request),
        timeout=DEFAULT_COMMAND_LIMIT,
    )


def _credentials(request: pb.RunTaskRequest) -> list[sandbox_pb.Credential]:
    """The gate adds them, as git would go on sending a header after a redirect to another host."""
    source = request.workspace.git
    if not source.credential:
        return list(request.credentials)
    url = urlsplit(source.url)
    own = sandbox_pb.Credential(
        host=f"{url.scheme}://{url.netloc}", value=f"Basic {basic_credential(source.credential)}"
    )

    def scope(credential: sandbox_pb.Credential) -> tuple[str, int | None, str]:
        [parsed] = parse_credentials([credential], "git.credential")
        return parsed.host, parsed.port, parsed.header

    others = (each for each in request.credentials if scope(each) != scope(own))
    return [own, *others][:MAX_CREDENTIALS]


@cache
def _program() -> bytes:
    return tar_of(
        (f"{package.replace('.', '/')}/{file.name}", file.read_bytes())
        for package in _PACKAGES
        for file in sorted(files(package).iterdir(), key=lambda file: file.name)
        if file.name.endswith(".py")
    )
