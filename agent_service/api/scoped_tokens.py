"""The RPC that makes a token for one task or one sandbox."""

from workcell._server.auth import Caller
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError


class ScopedTokensApi:
    async def create_scoped_token(
        self, request: pb.CreateScopedTokenRequest, caller: Caller
    ) -> pb.CreateScopedTokenResponse:
        raise FailedPreconditionError("BAD_REQUEST", "This build makes no scoped tokens yet.")
