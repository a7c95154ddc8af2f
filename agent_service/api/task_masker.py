"""A task's masker, for calls that are served outside its worker."""

from agent_service.request_rules import secrets_of
from agent_service.store import Store
from workcell._server.masking import Masker
from workcell._server.offloading import offload


async def task_masker(store: Store, service_masker: Masker, task_id: str) -> Masker:
    secrets = secrets_of(await store.tasks.request(task_id))
    return await offload(service_masker.including, secrets) if secrets else service_masker
