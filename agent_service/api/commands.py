"""The RPC that runs one command, for callers who can't reach the sandbox service."""

from collections.abc import AsyncGenerator

import grpc

from agent_service.request_rules import require
from agent_service.workspace.sandbox_services import SandboxClients
from workcell._server.auth import Caller
from workcell.agent import v1 as pb
from workcell.errors import UnavailableError, from_rpc_error
from workcell.sandbox import v1 as sandbox_pb


class CommandsApi:
    def __init__(self, sandboxes: SandboxClients) -> None:
        self._sandboxes = sandboxes

    async def run_command(
        self, request: pb.RunCommandRequest, caller: Caller
    ) -> AsyncGenerator[pb.RunCommandResponse, None]:
        require(request.command, "The command is empty. Give a shell script.", "BAD_COMMAND")
        fields = {field.name: value for field, value in request.ListFields()}
        command = sandbox_pb.ExecRequest(spec=fields.pop("sandbox", {}), **fields)
        # Never repeated: a throwaway sandbox can't say whether the command has run.
        service = self._sandboxes.service(caller.tenant)
        call = service.link.stub.Exec(command, metadata=service.metadata)
        try:
            async for piece in call:
                yield pb.RunCommandResponse(piece=piece)
        except grpc.aio.AioRpcError as error:
            if (failure := from_rpc_error(error)).reason in ("UNAVAILABLE", "CANCELLED"):
                failure = UnavailableError(
                    "SANDBOX_UNAVAILABLE",
                    "The sandbox service is out of reach, and the command may or may not have "
                    "run. Try again once that service is back.",
                )
            raise failure from None
        finally:
            call.cancel()
