"""The call that runs one command, for callers who can't reach the sandbox service."""

from collections.abc import AsyncGenerator

import grpc

from agent_service.api.base import Api
from workcell.agent import v1 as pb
from workcell.auth import Caller
from workcell.errors import from_rpc_error
from workcell.sandbox import v1 as sandbox_pb


class CommandsApi(Api):
    async def run_command(
        self, request: pb.RunCommandRequest, caller: Caller
    ) -> AsyncGenerator[pb.RunCommandResponse, None]:
        fields = {field.name: value for field, value in request.ListFields()}
        command = sandbox_pb.ExecRequest(spec=fields.pop("sandbox", {}), **fields)
        # Never repeated: a throwaway sandbox can't say whether the command has run.
        call = self.services.sandboxes.service(caller.tenant).start("Exec", command)
        try:
            async for piece in call:
                yield pb.RunCommandResponse(piece=piece)
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error) from None
        finally:
            call.cancel()
