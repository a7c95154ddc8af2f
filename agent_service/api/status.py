"""The RPC that tells the operator how the queue and the models are doing."""

import asyncio
from contextlib import suppress

from agent_service.interruptions import StoreUnavailableError
from agent_service.model.health import merge_health
from agent_service.model.stack import Models
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.replicas import REPORT_SECONDS
from agent_service.store.task_lists import sum_of_queues
from workcell._server.auth import Caller
from workcell.agent import v1 as pb
from workcell.errors import PermissionDeniedError

MAX_TENANTS = 1000
MAX_MODELS = 1000


class StatusApi:
    def __init__(self, store: Store, models: Models, settings: AgentSettings) -> None:
        self._store = store
        self._models = models
        self._settings = settings

    async def get_status(
        self, request: pb.GetStatusRequest, caller: Caller
    ) -> pb.GetStatusResponse:
        if not caller.is_operator:
            raise PermissionDeniedError(
                "OPERATOR_ONLY",
                "The status covers every tenant, so only the operator may read it. For your own "
                "tasks use ListTasks, and for the models ListModels.",
            )
        queues = await self._store.task_lists.queues()
        queues.sort(key=lambda each: (-each.queued, -each.running, each.tenant))
        replicas = [self._own_status(), *await self._store.replicas.others()]
        models = merge_health(model for replica in replicas for model in replica.models)
        for model in models:
            model.is_primary = model.name == self._models.primary
            model.is_fallback = model.name == self._models.fallback
        models.sort(key=lambda model: (not model.is_primary, not model.is_fallback))
        return pb.GetStatusResponse(
            queue=sum_of_queues(queues),
            tenants=queues[:MAX_TENANTS],
            models=models[:MAX_MODELS],
            replicas=len(replicas),
            task_slots=sum(replica.task_slots for replica in replicas),
            max_queued_tasks=self._settings.max_queued_tasks,
            is_cluster=self._store.database.is_shared,
        )

    async def keep_reporting(self) -> None:
        """Each replica has its own breakers, and any of them may be asked about all."""
        while self._store.database.is_shared:
            with suppress(StoreUnavailableError):
                await self._store.replicas.report(self._own_status())
            await asyncio.sleep(REPORT_SECONDS)

    def _own_status(self) -> pb.GetStatusResponse:
        defaults = filter(None, (self._models.primary, self._models.fallback))
        return pb.GetStatusResponse(
            models=self._models.recent_calls.describe(defaults),
            task_slots=self._settings.max_running_tasks,
        )
