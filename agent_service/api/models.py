"""The RPCs that list the models, and change the default ones."""

from workcell._server.auth import Caller
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError


class ModelsApi:
    async def list_models(
        self, request: pb.ListModelsRequest, caller: Caller
    ) -> pb.ListModelsResponse:
        raise FailedPreconditionError("BAD_REQUEST", "This build lists no models yet.")

    async def set_models(
        self, request: pb.SetModelsRequest, caller: Caller
    ) -> pb.SetModelsResponse:
        raise FailedPreconditionError("BAD_REQUEST", "This build can't change its models yet.")
