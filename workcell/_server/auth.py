"""Authentication: which token, and so which tenant, a call has."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from workcell import errors
from workcell._server.tokens import TOKEN_PREFIX, TokenFile
from workcell._tenant_limits import TENANT_NAME

T = TypeVar("T")

OPERATOR_TENANT = "operator"
TENANT_HEADER = "workcell-tenant"
TASK_HEADER = "workcell-task"
RECHECK_SECONDS = 1.0


@dataclass(frozen=True)
class Caller:
    tenant: str = OPERATOR_TENANT
    token_name: str = ""
    """Empty for the operator's token, whichever tenant that acts for."""

    @property
    def is_operator(self) -> bool:
        return self.tenant == OPERATOR_TENANT


class Authenticator:
    def __init__(self, operator_token: str, tenant_tokens: TokenFile) -> None:
        if not operator_token:  # every caller has that one
            raise errors.ConfigurationError(
                "The file `token` in the data folder is empty. Delete it, and a new one is made."
            )
        self._operator_token = operator_token.encode()
        self._tenant_tokens = tenant_tokens

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        """The token's owner. See `effective_caller` for the tenant that the call is for."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if hmac.compare_digest(token.encode(), self._operator_token):
                return Caller()
            if token.startswith(TOKEN_PREFIX) and (owner := await self._tenant_tokens.find(token)):
                return Caller(owner.tenant, owner.name)
        raise errors.UnauthenticatedError(
            "BAD_TOKEN",
            "The token is missing, wrong or revoked. Send `authorization: Bearer TOKEN`, with one "
            "from `workcell token create`, or the operator's: WORKCELL_TOKEN, or the content of "
            "the file `token` in the service's data folder.",
        )


def effective_caller(owner: Caller, headers: Mapping[str, str]) -> Caller:
    """The operator's token may act for a tenant, as the agent service does for its callers."""
    tenant = headers.get(TENANT_HEADER, owner.tenant)
    if tenant == owner.tenant:
        return owner
    if owner.token_name:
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
        self._watcher: asyncio.Task[None] | None = None
        self._refusal: errors.WorkcellError | None = None
        self._step: asyncio.Timeout | None = None

    @asynccontextmanager
    async def checking(self, check: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
        self._watcher = asyncio.create_task(self._watch(check))
        try:
            yield
        finally:
            self._watcher.cancel()

    async def _watch(self, check: Callable[[], Awaitable[object]]) -> None:
        try:
            while True:
                await asyncio.sleep(RECHECK_SECONDS)
                await check()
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
