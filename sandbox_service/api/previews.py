"""The RPC that gives out previews."""

from workcell._server.auth import Caller
from workcell.errors import FailedPreconditionError
from workcell.sandbox import v1 as pb


class PreviewApi:
    async def create_preview(self, request: pb.CreatePreviewRequest, caller: Caller) -> None:
        raise FailedPreconditionError("NOT_ALLOWED", "This service has no previews yet.")
