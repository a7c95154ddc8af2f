"""Who is calling."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass

from workcell.errors import InvalidArgumentError, UnauthenticatedError

OPERATOR_TENANT = "operator"
TENANT_HEADER = "workcell-tenant"
TENANT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")


@dataclass(frozen=True)
class Caller:
    tenant: str = OPERATOR_TENANT

    @property
    def is_operator(self) -> bool:
        return self.tenant == OPERATOR_TENANT


class Authenticator:
    def __init__(self, operator_token: str) -> None:
        self._operator_token = operator_token.encode()

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        """The operator's token may act for a tenant, as the agent service does for its callers."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            token.encode(), self._operator_token
        ):
            raise UnauthenticatedError(
                "BAD_TOKEN",
                "The token is missing or wrong. Send `authorization: Bearer TOKEN`, with "
                "WORKCELL_TOKEN or the content of the file `token` in the service's data folder.",
            )
        tenant = headers.get(TENANT_HEADER, OPERATOR_TENANT)
        if not TENANT_NAME.fullmatch(tenant):
            raise InvalidArgumentError("BAD_TENANT", f"{TENANT_HEADER} is not a tenant's name.")
        return Caller(tenant)
