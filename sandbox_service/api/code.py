"""The RPC that runs code on a Jupyter kernel."""

from workcell._server.auth import Caller
from workcell.errors import FailedPreconditionError
from workcell.sandbox import v1 as pb


class CodeApi:
    def run_code(self, request: pb.RunCodeRequest, caller: Caller) -> None:
        raise FailedPreconditionError("NOT_ALLOWED", "This service can't run code yet.")
