"""What the console needs besides the RPCs: its sessions, their links, and tasks' maskers."""

import time
from contextlib import suppress

from agent_service.api.task_masker import task_masker
from agent_service.request_rules import require
from agent_service.store import Store
from workcell._server.auth import Authenticator, Caller, Grant, effective_caller
from workcell._server.masking import Masker
from workcell._tenant_limits import TENANT_HEADER
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, UnauthenticatedError

SESSION_SECONDS = 7 * 24 * 3600
DEFAULT_LINK_SECONDS = 600
MAX_LINK_SECONDS = 24 * 3600


class ConsoleApi:
    def __init__(self, authenticator: Authenticator, store: Store, masker: Masker) -> None:
        self._authenticator = authenticator
        self._store = store
        self._sessions = store.console_sessions
        self._masker = masker
        self.url = ""
        """Where browsers reach the console. It is set once the HTTP port is open."""

    async def create_console_link(
        self, request: pb.CreateConsoleLinkRequest, caller: Caller
    ) -> pb.CreateConsoleLinkResponse:
        asked = request.ttl.seconds + request.ttl.nanos / 1e9
        seconds = asked if request.HasField("ttl") else DEFAULT_LINK_SECONDS
        require(0 < seconds <= MAX_LINK_SECONDS, "ttl must be above 0, and at most 24 hours.")
        holder = effective_caller(caller, {TENANT_HEADER: request.tenant or caller.tenant})
        if not self.url:
            raise FailedPreconditionError(
                "NO_HTTP_PORT", "The console is on the HTTP port. Start the service with --http."
            )
        expires = time.time() + seconds
        code = await self._sessions.create("link", await self._authenticator.grant(holder), expires)
        reply = pb.CreateConsoleLinkResponse(url=f"{self.url}#sign-in={code}")
        reply.expire_time.FromMicroseconds(int(expires * 1e6))
        return reply

    async def sign_in(self, caller: Caller) -> str:
        """Gives the new session's secret."""
        return await self._start(await self._authenticator.grant(caller))

    async def sign_in_by_link(self, code: str) -> str:
        grant = await self._link(code)
        if not await self._sessions.end(code, "link"):
            raise _link_error()
        return await self._start(grant)

    async def tenant_of_link(self, code: str) -> str:
        return (await self._link(code)).tenant

    async def sign_out(self, secret: str) -> None:
        await self._sessions.end(secret)

    async def masker_of(self, task: pb.Task) -> Masker:
        return await task_masker(self._store, self._masker, task.id)

    async def _link(self, code: str) -> Grant:
        if grant := await self._sessions.find(code, "link"):
            with suppress(UnauthenticatedError):
                await self._authenticator.holder(grant)
                return grant
        raise _link_error()

    async def _start(self, grant: Grant) -> str:
        return await self._sessions.create("session", grant, time.time() + SESSION_SECONDS)


def _link_error() -> UnauthenticatedError:
    return UnauthenticatedError(
        "LINK_EXPIRED",
        "This link has been used, or has expired. Get another from `workcell console`.",
    )
