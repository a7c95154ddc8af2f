"""The sandbox service's client, for commands and files. `stub` and `metadata` reach the rest."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workcell._client.connection import RECONNECT_SECONDS, Connection, build, join_data
from workcell._client.folder import pack
from workcell._common.channels import DEFAULT_SANDBOX_ADDRESS
from workcell._common.retries import source_of
from workcell.errors import NotFoundError, UnavailableError
from workcell.sandbox import v1 as pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub
from workcell.settings import Settings

# A string is a shell script, and a sequence is a program with its arguments.
Command = str | Sequence[str]


@dataclass(frozen=True)
class Completed:
    stdout: bytes
    stderr: bytes
    exit: pb.Exit


class SandboxClient(Connection):
    service = "workcell.sandbox.v1.SandboxService"

    def __init__(
        self,
        address: str = DEFAULT_SANDBOX_ADDRESS,
        *,
        token: str | None = None,
        plaintext: bool = False,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> None:
        settings = Settings.load()
        token = token or settings.sandbox_service_token()
        super().__init__(address, token, settings, plaintext, reconnect_seconds)
        self.stub = SandboxServiceStub(self.channel)

    async def run(self, command: Command, **fields: Any) -> Completed:
        """Runs a command in a throwaway sandbox. `fields` are those of ExecRequest."""
        await self.connect()
        return await _collect(self.replies(self.stub.Exec, _exec_request(command, **fields)))

    @asynccontextmanager
    async def sandbox(self, **spec: Any) -> AsyncIterator["Sandbox"]:
        """A sandbox for the length of the block. `spec` has the fields of SandboxSpec."""
        request = build(pb.CreateSandboxRequest, request_id=_new_id(), spec=spec)
        sandbox_id = (await self.call(self.stub.CreateSandbox, request)).sandbox.id
        try:
            yield Sandbox(self, sandbox_id)
        finally:
            with suppress(NotFoundError):
                deletion = pb.DeleteSandboxRequest(sandbox_id=sandbox_id)
                await self.call(self.stub.DeleteSandbox, deletion)


@dataclass(frozen=True)
class Sandbox:
    client: SandboxClient
    id: str

    async def run(self, command: Command, **fields: Any) -> Completed:
        return await _collect(self.stream(command, **fields))

    def stream(self, command: Command, **fields: Any) -> AsyncGenerator[pb.ExecResponse]:
        """Yields output, then the exit. The command runs once, even if the service restarts."""
        request = _exec_request(command, **{"sandbox_id": self.id, "exec_id": _new_id()} | fields)
        return self.client.exec(self.client.stub.Exec, request)

    async def start(self, command: Command, exec_id: str, **fields: Any) -> None:
        """Leaves the command running; `stream("", exec_id=exec_id)` attaches to it."""
        async for _ in self.stream(command, exec_id=exec_id, background=True, **fields):
            pass

    async def read_file(self, path: str) -> bytes:
        request = pb.ReadFileRequest(sandbox_id=self.id, path=path)
        return await self.client.read(self.client.stub.ReadFile, request, join_data)

    async def write_file(self, path: str, content: bytes) -> None:
        first = pb.WriteFileRequest(sandbox_id=self.id, path=path, operation_id=_new_id())
        await self.client.send(self.client.stub.WriteFile, first, source_of(content))

    async def upload(self, folder: Path | str) -> None:
        """Copies what git would track or add there into the workspace."""
        first = pb.UploadArchiveRequest(sandbox_id=self.id, operation_id=_new_id())
        with await asyncio.to_thread(pack, Path(folder), with_history=False) as packed:
            await self.client.send(self.client.stub.UploadArchive, first, source_of(packed.archive))


def _new_id() -> str:
    return uuid.uuid4().hex


def _exec_request(command: Command, **fields: Any) -> pb.ExecRequest:
    fields["command" if isinstance(command, str) else "argv"] = command
    return build(pb.ExecRequest, **fields)


async def _collect(replies: AsyncIterator[pb.ExecResponse]) -> Completed:
    received = [reply async for reply in replies]
    if not received or not received[-1].HasField("exit"):
        raise UnavailableError("NO_EXIT", "The call ended before the command did.")
    return Completed(
        b"".join(reply.stdout for reply in received),
        b"".join(reply.stderr for reply in received),
        received[-1].exit,
    )
