"""Turns a git URL into an archive, in a sandbox of its own, so the agent has no credential."""

import re
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.journal.metadata import EventMetadata
from agent_service.request_rules import basic_credential
from agent_service.text import QUOTED_CHARS, head_and_tail
from agent_service.workspace.commands import run_command
from agent_service.workspace.provision import DEFAULT_COMMAND_LIMIT, Provisioner
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

# The URL and the ref are variables, so that they stay text.
_CLONE = """set -e
git -c init.defaultBranch=main init --quiet .
git fetch --quiet --depth 1 --no-tags -- "$URL" "$REF"
git -c advice.detachedHead=false checkout --quiet FETCH_HEAD
git rev-parse HEAD
"""


async def clone(journal: Journal, provisioner: Provisioner, request: pb.RunTaskRequest) -> None:
    source = request.workspace.git
    # Nothing listens in this sandbox, so even a loopback URL is for the gate to judge.
    environment = {"URL": source.url, "REF": source.ref or "HEAD", "no_proxy": "", "NO_PROXY": ""}
    if source.credential:
        # In the environment, the credential reaches no file that ends up in the archive.
        environment |= {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"http.{source.url}.extraHeader",
            "GIT_CONFIG_VALUE_0": f"Authorization: Basic {basic_credential(source.credential)}",
        }

    async def keep(replies: AsyncIterator[sandbox_pb.DownloadArchiveResponse]) -> str:
        return await journal.store_artifact(reply.data async for reply in replies)

    async def fetch(sandbox: SandboxHandle) -> None:
        execution = sandbox_pb.ExecRequest(
            exec_id="clone",
            command=_CLONE,
            env=environment,
            allowed_hosts=[urlsplit(source.url).hostname or ""],
            timeout=DEFAULT_COMMAND_LIMIT,
        )
        ran = await run_command(journal, sandbox, execution)
        commit = re.search(r"^[0-9a-f]{40}$", ran.output, re.MULTILINE)
        if not ran.passed or not commit:
            raise TaskFailedError(
                "CLONE_FAILED",
                f"Can't fetch {environment['REF']} from {source.url}. Check the URL, the ref and "
                f"the credential.\n{head_and_tail(ran.text(), QUOTED_CHARS)}",
            )
        archive = await sandbox.download_archive(keep)
        cloned = pb.Event(cloned=pb.Cloned(commit=commit[0]))
        await journal.append(cloned, EventMetadata(artifact_id=archive))
        await provisioner.release(sandbox)

    spec = sandbox_pb.SandboxSpec(limits=request.sandbox.limits)
    await provisioner.with_empty("clone", spec, fetch)
