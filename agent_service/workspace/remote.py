"""Runs git in a sandbox that the agent never enters, where it may reach the workspace's remote."""

import re
from collections.abc import AsyncIterator, Mapping
from urllib.parse import urlsplit

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.request_rules import basic_credential
from agent_service.text import QUOTED_CHARS, head_and_tail
from agent_service.workspace.cloning import install_program
from agent_service.workspace.commands import with_second_try
from agent_service.workspace.provision import DEFAULT_COMMAND_LIMIT
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._client.commands import Completed
from workcell._common.network_advice import network_causes, unlisted_hosts
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

MAX_OUTPUT_BYTES = 4 * 1024 * 1024
HISTORY_DEPTH = 500
"""How far back one commit is looked for among another's ancestors."""

# Whatever comes from a caller or a repository is a variable or a file, so that it stays text.
_PRELUDE = f"""set -e
export LC_ALL=C GIT_TERMINAL_PROMPT=0 GIT_LITERAL_PATHSPECS=1
export GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null
git() {{ command git -c safe.directory='*' -c core.hooksPath=/dev/null -c core.fsmonitor=false \\
  -c commit.gpgSign=false -c gc.auto=0 -c init.defaultBranch=main "$@"; }}
fetch() {{
  git fetch --quiet --no-tags --no-recurse-submodules --depth {HISTORY_DEPTH} -- "$URL" "$@"
}}
is_ancestor() {{ git merge-base --is-ancestor "$1" "$2" 2>/dev/null; }}
"""
# Nothing listens in these sandboxes, so even a loopback URL is for the gate to judge.
_THROUGH_THE_GATE = {"no_proxy": "", "NO_PROXY": ""}
_DENIED = re.compile(r"Authentication failed|could not read Username|rror:? 40[13]|' not found")


async def run_git(
    sandbox: SandboxHandle,
    key: str,
    script: str,
    variables: Mapping[str, str],
    remote: pb.GitSource | None = None,
) -> Completed:
    """Only a script that is given the remote has the network and the credential, and two tries."""
    execution = sandbox_pb.ExecRequest(
        exec_id=key,
        command=_PRELUDE + script,
        env=variables,
        timeout=DEFAULT_COMMAND_LIMIT,
        max_output_bytes=MAX_OUTPUT_BYTES,
    )
    if not remote:
        return await sandbox.capture(execution)
    execution.env.update(_environment(remote))
    execution.allowed_hosts.append(urlsplit(remote.url).hostname or "")
    return await with_second_try(sandbox.capture, execution)


def _environment(source: pb.GitSource) -> dict[str, str]:
    """The gate adds credentials only to downloads, so git has this one. A redirect can take it to
    no other host, and not from https to http."""
    environment = {"URL": source.url} | _THROUGH_THE_GATE
    environment["GIT_ALLOW_PROTOCOL"] = "https" + ":http" * (urlsplit(source.url).scheme == "http")
    if source.credential:
        environment |= {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"http.{source.url}.extraHeader",
            "GIT_CONFIG_VALUE_0": f"Authorization: Basic {basic_credential(source.credential)}",
        }
    return environment


async def upload_large_files(
    journal: Journal, sandbox: SandboxHandle, request: pb.RunTaskRequest, folder: str
) -> None:
    source = request.workspace.git
    authorization = source.credential and f"Basic {basic_credential(source.credential)}"
    variables = {
        "URL": source.url,
        "BRANCH": request.publish.branch,
        "AUTHORIZATION": authorization,
    }
    execution = sandbox_pb.ExecRequest(
        exec_id="lfs",
        argv=[*await install_program(sandbox, "lfs_upload"), folder],
        env=variables | _THROUGH_THE_GATE,
        allowed_hosts=["*"],  # the server says where each object goes
        timeout=DEFAULT_COMMAND_LIMIT,
        max_output_bytes=MAX_OUTPUT_BYTES,
    )
    if (ran := await with_second_try(sandbox.capture, execution)).exit.code:
        raise push_failure(journal, source, ran)


async def read_fields(sandbox: SandboxHandle, name: str) -> list[bytes]:
    """A script's output in /tmp, in which a NUL ends each field."""

    async def join(replies: AsyncIterator[sandbox_pb.ReadFileResponse]) -> bytes:
        return b"".join([reply.data async for reply in replies])

    request = sandbox_pb.ReadFileRequest(path=f"/tmp/{name}", allow_outside_workspace=True)
    return (await sandbox.read_file(request, join)).split(b"\0")[:-1]


def git_error(journal: Journal, ran: Completed) -> str:
    """What git said, fit for an error's message."""
    text = journal.masker.text(ran.stderr.decode(errors="replace").strip())
    if ran.exit.reason != sandbox_pb.EXIT_REASON_EXITED:
        text += f"\n[{sandbox_pb.ExitReason.Name(ran.exit.reason)}]"
    return head_and_tail(text, QUOTED_CHARS)


def push_failure(journal: Journal, source: pb.GitSource, ran: Completed) -> TaskFailedError:
    said = git_error(journal, ran)
    causes = network_causes(ran.exit, said)  # to git, the gate's refusal looks like the server's
    if hosts := ", ".join(unlisted_hosts(ran.exit)):
        causes.append(f"It redirects to {hosts}. Use the repository's present URL.")
    if causes or not _DENIED.search(said):
        summary = " ".join([f"Can't push to {source.url}.", *causes])
        return TaskFailedError("PUBLISH_FAILED", f"{summary}\n{said}")
    cause = "has expired, or may not push" if source.credential else "is missing"
    return TaskFailedError(
        "PUBLISH_DENIED",
        f"The credential for {source.url} {cause}. Send a fresh one that can push in "
        f"workspace.git.credential, in a new task or one that continues this one.\n{said}",
    )
