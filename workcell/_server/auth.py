"""Authentication: which token, and so which tenant, a call has."""

import asyncio
import hmac
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from workcell import errors
from workcell._server import scoped_tokens
from workcell._server.scopes import Scope
from workcell._server.tokens import TOKEN_PREFIX, TokenFile, token_hash
from workcell._tenant_limits import TENANT_HEADER, TENANT_NAME

T = TypeVar("T")

OPERATOR_TENANT = "operator"
TASK_HEADER = "workcell-task"
SESSION = ":session"
"""The console puts a session's secret under this name, which no header can have."""
RECHECK_SECONDS = 1.0


@dataclass(frozen=True)
class Caller:
    tenant: str = OPERATOR_TENANT
    token_name: str = ""
    """Empty for the operator's token, whichever tenant that acts for."""
    scope: Scope | None = None
    """Set for a scoped token, whose `token_name` is that of the token that asked for it."""

    @property
    def is_operator(self) -> bool:
        return self.tenant == OPERATOR_TENANT and not self.scope

    @property
    def has_operator_token(self) -> bool:
        return not (self.token_name or self.scope)


@dataclass(frozen=True)
class Grant:
    """What a session of the console stands for. It holds as long as the token that made it."""

    tenant: str
    token_name: str
    fingerprint: str
    """A keyed hash of that token, so that a new operator's token ends the old one's sessions."""


class Authenticator:
    def __init__(
        self,
        operator_token: str,
        tenant_tokens: TokenFile,
        digest: scoped_tokens.Digest | None = None,
        sessions: Callable[[str], Awaitable[Grant | None]] | None = None,
    ) -> None:
        """A service with no `digest` neither makes nor takes scoped tokens."""
        if not operator_token:  # every caller has that one
            raise errors.ConfigurationError(
                "The file `token` in the data folder is empty. Delete it, and a new one is made."
            )
        self._operator_token = operator_token.encode()
        self._tenant_tokens = tenant_tokens
        self._digest = digest
        self._sessions = sessions

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        """The token's owner. See `effective_caller` for the tenant that the call is for."""
        if SESSION in headers and self._sessions:
            return await self.holder(await self._sessions(headers[SESSION]))
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if hmac.compare_digest(token.encode(), self._operator_token):
                return Caller()
            if token.startswith(TOKEN_PREFIX) and (owner := await self._tenant_tokens.find(token)):
                return Caller(owner.tenant, owner.name)
            if token.startswith(scoped_tokens.SCOPED_PREFIX):
                return await self._identify_scoped(token)
        raise errors.UnauthenticatedError(
            "BAD_TOKEN",
            "The token is missing, wrong or revoked. Send `authorization: Bearer TOKEN`, with one "
            "from `workcell token create`, or the operator's: WORKCELL_TOKEN, or the content of "
            "the file `token` in the service's data folder.",
        )

    async def scoped_token(self, caller: Caller, scope: Scope, expires: float) -> str:
        claims = scoped_tokens.Claims(
            tenant=caller.tenant, parent=caller.token_name, scope=scope, expires=expires
        )
        if not (self._digest and (parent_hash := await self._hash_of(claims.parent))):
            raise errors.UnauthenticatedError("BAD_TOKEN", "The token has just been revoked.")
        return scoped_tokens.sign(claims, parent_hash, self._digest)

    async def grant(self, caller: Caller) -> Grant:
        if not (fingerprint := await self._fingerprint(caller.token_name)):
            raise errors.UnauthenticatedError("BAD_TOKEN", "The token has just been revoked.")
        return Grant(caller.tenant, caller.token_name, fingerprint)

    async def holder(self, grant: Grant | None) -> Caller:
        if not grant or grant.fingerprint != await self._fingerprint(grant.token_name):
            raise errors.UnauthenticatedError(
                "SESSION_ENDED", "The session has ended, or its token is revoked. Sign in again."
            )
        if grant.tenant != OPERATOR_TENANT and not grant.token_name:
            # The operator made it for a tenant. With a name, it has only that tenant's rights.
            return Caller(grant.tenant, OPERATOR_TENANT)
        return Caller(grant.tenant, grant.token_name)

    async def _fingerprint(self, token_name: str) -> str | None:
        if self._digest and (hashed := await self._hash_of(token_name)):
            return self._digest(f"session {hashed}".encode()).hex()
        return None

    async def _identify_scoped(self, token: str) -> Caller:
        if not self._digest:
            raise errors.UnauthenticatedError(
                "BAD_TOKEN", "A scoped token works only at the agent service's addresses."
            )
        claims = scoped_tokens.unverified_claims(token)
        parent_hash = await self._hash_of(claims.parent) if claims else None
        if not (
            claims and parent_hash and scoped_tokens.is_genuine(token, parent_hash, self._digest)
        ):
            raise errors.UnauthenticatedError(
                "BAD_TOKEN", "The scoped token is wrong, or the token that made it is revoked."
            )
        if claims.expires <= time.time():
            raise errors.UnauthenticatedError(
                "TOKEN_EXPIRED", "The scoped token has expired. Get a new one, and call again."
            )
        return Caller(claims.tenant, claims.parent, claims.scope)

    async def _hash_of(self, token_name: str) -> str | None:
        if token_name:
            return await self._tenant_tokens.hash_of(token_name)
        return token_hash(self._operator_token.decode())


def effective_caller(owner: Caller, headers: Mapping[str, str]) -> Caller:
    """The operator's token may act for a tenant, as the agent service does for its callers."""
    tenant = headers.get(TENANT_HEADER, owner.tenant)
    if tenant == owner.tenant:
        return owner
    if not owner.has_operator_token:
        raise errors.PermissionDeniedError(
            "NOT_YOUR_TENANT", f"This token is for {owner.tenant} alone. Drop {TENANT_HEADER}."
        )
    if not re.fullmatch(TENANT_NAME, tenant):
        raise errors.InvalidArgumentError("BAD_TENANT", f"{TENANT_HEADER} is not a tenant's name.")
    return Caller(tenant)


class RevocationWatch:
    """Ends an open call once its token is no longer good.

    Only the call's own steps are interrupted. Between two replies the front end has the task, and
    could not tell that cancellation from a hang-up.
    """

    def __init__(self) -> None:
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._refusal: errors.WorkcellError | None = None
        self._step: asyncio.Timeout | None = None

    def start(self, check: Callable[[], Awaitable[object]]) -> None:
        """Most calls end before the first check, and cost only a timer."""

        def begin() -> None:
            self._watcher = asyncio.create_task(self._watch(check))

        self._watcher = asyncio.get_running_loop().call_later(RECHECK_SECONDS, begin)

    def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _watch(self, check: Callable[[], Awaitable[object]]) -> None:
        try:
            while True:
                await check()
                await asyncio.sleep(RECHECK_SECONDS)
        except errors.WorkcellError as error:
            self._refusal = error
            if self._step:
                self._step.reschedule(0)

    async def step(self, work: Callable[[], Awaitable[T]]) -> T:
        if not self._watcher:
            return await work()
        if self._refusal:
            raise self._refusal
        try:
            async with asyncio.timeout(None) as self._step:
                return await work()
        except TimeoutError as error:
            raise self._refusal or error from None
        finally:
            self._step = None
