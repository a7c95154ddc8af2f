"""The RPCs for stored data: artifacts, governance notes, memory and cached model replies."""

import re
from collections.abc import AsyncGenerator, AsyncIterator

from agent_service.request_rules import check_id, require, secrets_of
from agent_service.store import Store
from agent_service.store.memories import Space
from agent_service.workspace.patch_secrets import shows_secret
from workcell._server.auth import Caller
from workcell._server.masking import Masker
from workcell._server.offloading import offload
from workcell._server.paging import Page, bad_page_token
from workcell._server.scopes import Scope
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError

MAX_PAGE_SIZE = 500


class StorageApi:
    def __init__(self, store: Store, max_upload_bytes: int, masker: Masker) -> None:
        self._masker = masker
        self._store = store
        self._max_upload_bytes = max_upload_bytes

    async def upload_artifact(
        self, requests: AsyncIterator[pb.UploadArtifactRequest], caller: Caller
    ) -> pb.UploadArtifactResponse:
        limit = self._max_upload_bytes

        async def pieces() -> AsyncGenerator[bytes, None]:
            size = 0
            async for request in requests:
                size += len(request.data)
                require(
                    size <= limit,
                    f"The upload passes {limit:,} bytes (WORKCELL_MAX_UPLOAD_BYTES).",
                    "TOO_LARGE",
                )
                yield request.data

        # Only a later request can say whether it holds a secret.
        artifact_id = await self._store.artifacts.put(caller.tenant, pieces(), sealed=True)
        return pb.UploadArtifactResponse(artifact_id=artifact_id)

    async def read_artifact(
        self, request: pb.ReadArtifactRequest, caller: Caller
    ) -> AsyncGenerator[pb.ReadArtifactResponse, None]:
        if caller.scope:
            pieces = self._read_in_scope(caller.tenant, caller.scope, request.artifact_id)
        else:
            pieces = self._store.artifacts.read(caller.tenant, request.artifact_id)
        async for data in pieces:
            yield pb.ReadArtifactResponse(data=data)

    async def _read_in_scope(
        self, tenant: str, scope: Scope, artifact_id: str
    ) -> AsyncGenerator[bytes, None]:
        """What the task produced, but not its upload. A patch isn't masked, so it is searched."""
        task = await self._store.tasks.request(scope.id)
        is_used = await self._store.artifacts.is_used_by(scope.id, artifact_id)
        if not is_used or artifact_id == task.workspace.artifact_id:
            raise scope.refusal("that artifact")
        masker = await self._masker.including(secrets_of(task))
        held = b""  # until the next piece shows that no secret begins at its end
        async for data in self._store.artifacts.read(tenant, artifact_id):
            if await offload(shows_secret, held + data, masker):
                raise scope.refusal("an artifact that holds a secret")
            if held:
                yield held
            held = data
        yield held

    async def delete_artifact(
        self, request: pb.DeleteArtifactRequest, caller: Caller
    ) -> pb.DeleteArtifactResponse:
        await self._store.artifacts.delete(caller.tenant, request.artifact_id)
        return pb.DeleteArtifactResponse()

    async def list_notes(
        self, request: pb.ListNotesRequest, caller: Caller
    ) -> pb.ListNotesResponse:
        require(request.proposal_id, "proposal_id is empty. Name the proposal.")
        check_id("proposal_id", request.proposal_id)
        page: Page[str] = Page(request, MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        after = _row_id(request.page_token)
        for row in await self._store.notes.page(
            caller.tenant, request.proposal_id, after, page.limit
        ):
            page.add(row.text, str(row.id))
        return pb.ListNotesResponse(notes=page.items, next_page_token=page.next_token)

    async def list_memory_entries(
        self, request: pb.ListMemoryEntriesRequest, caller: Caller
    ) -> pb.ListMemoryEntriesResponse:
        space = _space(caller, request.memory)
        page: Page[pb.MemoryEntry] = Page(request, MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        for row in await self._store.memories.page(space, _row_id(request.page_token), page.limit):
            entry = pb.MemoryEntry(id=row.key, text=row.text, task_id=row.task_id)
            entry.create_time.FromMicroseconds(int(row.created_at * 1e6))
            entry.use_time.FromMicroseconds(int(row.used_at * 1e6))
            page.add(entry, str(row.id))
        return pb.ListMemoryEntriesResponse(entries=page.items, next_page_token=page.next_token)

    async def delete_memory_entry(
        self, request: pb.DeleteMemoryEntryRequest, caller: Caller
    ) -> pb.DeleteMemoryEntryResponse:
        check_id("entry_id", request.entry_id)
        if not await self._store.memories.delete(_space(caller, request.memory), request.entry_id):
            raise NotFoundError(
                "ENTRY_NOT_FOUND", "That memory has no such entry. ListMemoryEntries gives the ids."
            )
        return pb.DeleteMemoryEntryResponse()

    async def clear_cache(
        self, request: pb.ClearCacheRequest, caller: Caller
    ) -> pb.ClearCacheResponse:
        return pb.ClearCacheResponse(removed=await self._store.replies.clear(caller.tenant))


def _space(caller: Caller, name: str) -> Space:
    require(name, "memory is empty. Name the space, as a task's request does.")
    check_id("memory", name)
    return Space(caller.tenant, name)


def _row_id(page_token: str) -> int:
    if not re.fullmatch(r"[0-9]{0,18}", page_token):
        raise bad_page_token()
    return int(page_token or 0)
