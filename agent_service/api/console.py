"""Signing in to the console: its sessions, and the links that start one."""

import time
from contextlib import suppress

from agent_service.store.console_sessions import ConsoleSessions
from workcell._server.auth import Authenticator, Caller, Grant
from workcell.errors import UnauthenticatedError

SESSION_SECONDS = 7 * 24 * 3600


class ConsoleApi:
    def __init__(self, authenticator: Authenticator, sessions: ConsoleSessions) -> None:
        self._authenticator = authenticator
        self._sessions = sessions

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
