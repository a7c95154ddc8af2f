"""A task's masker, for calls that are served outside its worker."""

from agent_service.request_rules import secrets_of
from agent_service.store import Store
from workcell._server.masking import Masker


async def task_masker(store: Store, service_masker: Masker, task_id: str) -> Masker:
    return await service_masker.including(secrets_of(await store.tasks.request(task_id)))
