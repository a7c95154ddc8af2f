"""The RPC that runs one command in a throwaway sandbox."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from agent_service.api.sandbox_relay import SandboxRelay
from agent_service.request_rules import require
from workcell._server.auth import Caller
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb


class CommandsApi:
    def __init__(self, sandboxes: SandboxRelay) -> None:
        self._sandboxes = sandboxes

    async def run_command(
        self, request: pb.RunCommandRequest, caller: Caller
    ) -> AsyncGenerator[pb.RunCommandResponse, None]:
        require(request.command, "The command is empty. Give a shell script.", "BAD_COMMAND")
        fields = {field.name: value for field, value in request.ListFields()}
        command = sandbox_pb.ExecRequest(spec=fields.pop("sandbox", {}), **fields)
        async with aclosing(self._sandboxes.stream("Exec", command, caller)) as pieces:
            async for piece in pieces:
                yield pb.RunCommandResponse(piece=piece)
