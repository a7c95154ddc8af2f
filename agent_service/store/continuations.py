"""What a continued task starts from, stored so that a conversation takes linear room.

Its initial state repeats most of its parent's, so it is an artifact, whose chunks they share. It
also needs the artifacts of all earlier turns. Its parent keeps those alive for it, and only when
the parent is deleted does it get a row for each.
"""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select, update

from agent_service.interruptions import StoreUnavailableError
from agent_service.store.artifacts import Artifacts, complete_drafts, use_artifacts
from agent_service.store.database import Database
from agent_service.store.schema import artifact_uses, continuations, tasks
from agent_service.store.shared_chunks import lock_storage
from workcell.errors import NotFoundError


@dataclass(frozen=True)
class Continuation:
    parent_id: str
    initial_state: bytes
    sealed: bool


class Continuations:
    def __init__(self, database: Database, artifacts: Artifacts) -> None:
        self._database = database
        self._artifacts = artifacts

    @asynccontextmanager
    async def drafted(
        self, tenant: str, continuation: Continuation, inherited: Collection[str]
    ) -> AsyncIterator[list[str]]:
        """Gives the artifacts for `add`, and deletes them unless that was committed."""
        drafts: list[str] = []
        listing = "\n".join(sorted(inherited)).encode()
        contents = (continuation.initial_state, continuation.sealed), (listing, False)
        try:
            for data, sealed in contents:
                drafts.append(
                    await self._artifacts.put(tenant, data, sealed=sealed, draft=True, shared=True)
                )
            yield drafts
        finally:
            with suppress(StoreUnavailableError):  # the janitor finds what is left
                await self._artifacts.discard(*drafts)

    def add(
        self, connection: Connection, tenant: str, task_id: str, parent_id: str, drafts: list[str]
    ) -> None:
        lock_storage(connection, tenant)
        parent = select(tasks.c.id).where(tasks.c.id == parent_id, ~tasks.c.deleted)
        if not connection.scalar(parent):
            raise NotFoundError("TASK_NOT_FOUND", f"The task {parent_id} has just been deleted.")
        complete_drafts(connection, drafts)
        use_artifacts(connection, tenant, task_id, drafts)
        origin_id, inherited_id = drafts
        row = {"task_id": task_id, "parent_id": parent_id}
        connection.execute(
            insert(continuations), row | {"origin_id": origin_id, "inherited_id": inherited_id}
        )

    def detach_a_child(self, connection: Connection, tenant: str, parent_id: str) -> bool:
        """False if the parent has none left. The caller has locked the tenant's storage."""
        children = select(continuations).where(continuations.c.parent_id == parent_id)
        if not (child := connection.execute(children.limit(1)).first()):
            return False
        listing = self._artifacts.read_whole(connection, tenant, child.inherited_id)
        if ids := listing.decode().split():
            connection.execute(
                self._database.upsert(artifact_uses).on_conflict_do_nothing(),
                [{"task_id": child.task_id, "artifact_id": each} for each in ids],
            )
        this = continuations.c.task_id == child.task_id
        connection.execute(update(continuations).where(this).values(parent_id=None))
        return True
