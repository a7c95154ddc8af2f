"""The RPC that makes a token for one task or one sandbox."""

import time

from agent_service.api.sandbox_relay import SandboxRelay
from agent_service.request_rules import require
from agent_service.store.tasks import Tasks
from workcell._server.auth import Authenticator, Caller
from workcell._server.scopes import Scope
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

DEFAULT_TTL_SECONDS = 3600
# One can't be revoked by itself, so none lasts long.
MAX_TTL_SECONDS = 24 * 3600


class ScopedTokensApi:
    def __init__(self, authenticator: Authenticator, tasks: Tasks, sandboxes: SandboxRelay) -> None:
        self._authenticator = authenticator
        self._tasks = tasks
        self._sandboxes = sandboxes

    async def create_scoped_token(
        self, request: pb.CreateScopedTokenRequest, caller: Caller
    ) -> pb.CreateScopedTokenResponse:
        require(request.task_id or request.sandbox_id, "Give task_id or sandbox_id.")
        asked = request.ttl.seconds + request.ttl.nanos / 1e9
        seconds = asked if request.HasField("ttl") else DEFAULT_TTL_SECONDS
        require(0 < seconds <= MAX_TTL_SECONDS, "ttl must be above 0, and at most 24 hours.")
        if request.task_id:
            await self._tasks.get(caller.tenant, request.task_id)
            scope = Scope("task", request.task_id, request.read_only)
        else:
            look = sandbox_pb.GetSandboxRequest(sandbox_id=request.sandbox_id, peek=True)
            await self._sandboxes.unary("GetSandbox", look, caller)
            scope = Scope("sandbox", request.sandbox_id, request.read_only)
        expires = time.time() + seconds
        reply = pb.CreateScopedTokenResponse(
            token=await self._authenticator.scoped_token(caller, scope, expires)
        )
        reply.expire_time.FromMicroseconds(int(expires * 1e6))
        return reply
