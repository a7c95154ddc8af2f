"""The ways in which a run of a task stops short. No tool or wrapper may swallow one."""

import grpc

from workcell.errors import UnavailableError, WorkcellError


class Interruption(Exception):
    pass


class TaskFailedError(Interruption, WorkcellError):
    """The task ends, with this reason and message in its result."""


class FencedError(Interruption):
    """A later worker has claimed the task, so this one may do nothing more."""


class StoreUnavailableError(Interruption, UnavailableError):
    """The last write may or may not have happened, so the run starts again from the journal."""


class DiskFullError(StoreUnavailableError):
    """Nothing was written. A task pauses until there is room."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED

    def __init__(self) -> None:
        super().__init__(
            "DISK_FULL",
            "The service's data disk has no room for this. Delete tasks or artifacts, or have "
            "the operator enlarge the disk.",
        )


class Waiting(Interruption):
    """The task needs an answer. It gives up its worker until one comes, or until `expires`."""

    def __init__(self, expires: float) -> None:
        super().__init__(expires)
        self.expires = expires
