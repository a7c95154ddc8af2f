"""The sandbox service's client: it makes and finds sandboxes and checkpoints."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from workcell._client import commands
from workcell._client.commands import Command, Completed
from workcell._client.connection import build, new_id
from workcell._client.content import Content, Input, in_memory
from workcell._client.sandbox import Sandbox
from workcell._client.sandbox_connection import SandboxConnection
from workcell.sandbox import v1 as pb


class SandboxClient(SandboxConnection):
    """The token is WORKCELL_SANDBOX_TOKEN, or else the one that `Client` would use.

    Calls and streams outlast an outage of up to `reconnect_seconds`.
    """

    async def run(
        self,
        command: Command,
        *,
        stdin: Input | None = None,
        files: Mapping[str, Content] | None = None,
        **fields: Any,
    ) -> Completed:
        """Runs a command in a throwaway sandbox. `fields` are those of ExecRequest."""
        stdin, files = stdin or b"", files or {}
        parts = [in_memory(content) for content in (stdin, *files.values())]
        if None not in parts and sum(len(p or b"") for p in parts) <= commands.MAX_INLINE_BYTES:
            seeds = dict(zip(files, parts[1:], strict=True))
            request = commands.exec_request(command, stdin=parts[0], files=seeds, **fields)
            await self.check_service()
            return await commands.collect(self.replies(self.stub.Exec, request))
        async with self.sandbox(fields.pop("spec", None)) as sandbox:
            for path, content in files.items():
                await sandbox.write_file(path, content)
            return await sandbox.run(command, stdin=stdin, **fields)

    async def create(
        self,
        spec: pb.SandboxSpec | dict[str, Any] | None = None,
        /,
        *,
        request_id: str = "",
        **fields: Any,
    ) -> Sandbox:
        """A sandbox that stays until it is deleted or expires. `fields` are as in SandboxSpec."""
        request = build(pb.CreateSandboxRequest, request_id=request_id or new_id(), spec=spec)
        request.spec.MergeFrom(build(pb.SandboxSpec, **fields))
        return Sandbox(self, (await self.call(self.stub.CreateSandbox, request)).sandbox.id)

    @asynccontextmanager
    async def sandbox(
        self, spec: pb.SandboxSpec | dict[str, Any] | None = None, /, **fields: Any
    ) -> AsyncIterator[Sandbox]:
        """As `create`, but the sandbox is deleted at the end of the block."""
        sandbox = await self.create(spec, **fields)
        try:
            yield sandbox
        finally:
            await sandbox.delete()

    async def connect(self, sandbox_id: str) -> Sandbox:
        """A sandbox that exists, running or paused. It stays as it is."""
        sandbox = Sandbox(self, sandbox_id)
        await sandbox.describe(peek=True)
        return sandbox

    async def sandboxes(self, **fields: Any) -> list[pb.Sandbox]:
        """All of the caller's, or those that fit `fields`, as in ListSandboxesRequest."""
        pages = self.pages(self.stub.ListSandboxes, build(pb.ListSandboxesRequest, **fields))
        return [sandbox async for page in pages for sandbox in page.sandboxes]

    async def checkpoints(self, **fields: Any) -> list[pb.Checkpoint]:
        """All of the caller's, or those with the given `labels`; newest first."""
        pages = self.pages(self.stub.ListCheckpoints, build(pb.ListCheckpointsRequest, **fields))
        return [checkpoint async for page in pages for checkpoint in page.checkpoints]

    async def get_checkpoint(self, checkpoint_id: str) -> pb.Checkpoint:
        request = build(pb.GetCheckpointRequest, checkpoint_id=checkpoint_id)
        return (await self.call(self.stub.GetCheckpoint, request)).checkpoint

    async def delete_checkpoint(self, checkpoint_id: str) -> None:
        request = build(pb.DeleteCheckpointRequest, checkpoint_id=checkpoint_id)
        await self.call(self.stub.DeleteCheckpoint, request)

    async def usage(self, **fields: Any) -> list[pb.SandboxUsage]:
        """How long sandboxes ran in each recent hour. `Client.usage` adds these up."""
        pages = self.pages(self.stub.ListSandboxUsage, build(pb.ListSandboxUsageRequest, **fields))
        return [hour async for page in pages for hour in page.hours]

    async def fetch(self, url: str, **fields: Any) -> pb.FetchResponse:
        """A GET through the egress gate, which needs `allowed_hosts`."""
        return await self.call(self.stub.Fetch, build(pb.FetchRequest, url=url, **fields))
