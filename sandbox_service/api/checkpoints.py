"""The RPCs for checkpoints."""

from typing import NoReturn

from workcell._server.auth import Caller
from workcell.errors import FailedPreconditionError


class CheckpointApi:
    async def _refuse(self, request: object, caller: Caller) -> NoReturn:
        raise FailedPreconditionError("NOT_ALLOWED", "This call is not implemented yet.")

    create_checkpoint = get_checkpoint = list_checkpoints = delete_checkpoint = _refuse
    pause_sandbox = resume_sandbox = _refuse
