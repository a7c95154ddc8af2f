"""What the local backend and the cluster backend both provide."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from agent_service.journal.hub import Hub
from agent_service.runner.run import Services
from agent_service.store import Store
from agent_service.store.database import Database
from agent_service.workspace.placement import Placement
from workcell.agent import v1 as pb
from workcell.errors import ResourceExhaustedError


class Scheduler(Protocol):
    async def create(self, tenant: str, asked: pb.CreateScheduleRequest) -> pb.Schedule: ...
    async def page(
        self, tenant: str | None, asked: pb.ListSchedulesRequest
    ) -> pb.ListSchedulesResponse: ...
    async def delete(self, tenant: str, schedule_id: str) -> None: ...


class Dispatcher(Protocol):
    def running(self) -> AbstractAsyncContextManager[None]:
        """Runs tasks while it is open. Those that it leaves unfinished are resumed later."""

    def admitting(self, task_id: str, tenant: str) -> AbstractAsyncContextManager[None]:
        """Wraps the storing of a new task, which is then sure to run. Raises if there's no room."""

    async def wake(self, task_id: str, *, cancelled: bool = False) -> None:
        """Says that a task has an answer or a cancellation in its inbox."""

    def scheduler(self) -> Scheduler: ...


class Admitter(Protocol):
    """The API's admission, which a scheduled task passes like any other."""

    async def admit(self, dispatcher: Dispatcher, tenant: str, asked: pb.RunTaskRequest) -> str: ...
    async def dry_run(self, tenant: str, asked: pb.RunTaskRequest) -> None: ...


class Backend(Protocol):
    @property
    def database(self) -> Database: ...

    def connected(self, store: Store) -> AbstractAsyncContextManager[tuple[Hub, Placement]]:
        """Comes before anything is written, so that a service with the wrong key does no harm."""

    def dispatcher(self, services: Services, admitter: Admitter) -> Dispatcher: ...


def queue_full(limit: int) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        "QUEUE_FULL",
        f"{limit} tasks are queued already. Try again later, or raise WORKCELL_MAX_QUEUED_TASKS.",
    )
