"""The RPCs for checkpoints."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandbox_service.api.commands import check_id
from sandbox_service.lifecycle.checkpoint_store import StoredCheckpoint
from sandbox_service.lifecycle.checkpoints import Source
from sandbox_service.lifecycle.labels import check_labels, has_labels
from sandbox_service.lifecycle.registry import SandboxRegistry
from workcell._server.auth import Caller
from workcell._server.paging import Page
from workcell.sandbox import v1 as pb

DEFAULT_PAGE_SIZE = 100
_END_OF_TIME_MICROSECONDS = 1 << 62


class CheckpointApi:
    def __init__(self, registry: SandboxRegistry) -> None:
        self._registry = registry
        self._checkpoints = registry.checkpoints

    async def create_checkpoint(
        self, request: pb.CreateCheckpointRequest, caller: Caller
    ) -> pb.CreateCheckpointResponse:
        check_id("request_id", request.request_id)
        check_labels(request.labels)

        @asynccontextmanager
        async def hold_source() -> AsyncIterator[Source]:
            """Not before it is needed: a repeat is answered even if the sandbox has gone."""
            listed = await self._registry.find_listed(request.sandbox_id, caller)
            async with listed.held_still(request) as source:
                yield source

        made = await self._checkpoints.create(request, caller.tenant, hold_source)
        return pb.CreateCheckpointResponse(checkpoint=_describe(made))

    async def get_checkpoint(
        self, request: pb.GetCheckpointRequest, caller: Caller
    ) -> pb.GetCheckpointResponse:
        found = await self._checkpoints.find(request.checkpoint_id, caller.tenant)
        return pb.GetCheckpointResponse(checkpoint=_describe(found))

    async def list_checkpoints(
        self, request: pb.ListCheckpointsRequest, caller: Caller
    ) -> pb.ListCheckpointsResponse:
        check_labels(request.labels)
        page: Page[pb.Checkpoint] = Page(request, DEFAULT_PAGE_SIZE, reason="BAD_PAGE_SIZE")
        for each in sorted(await self._checkpoints.owned_by(caller.tenant), key=_position):
            token = _position(each)
            is_due = token > request.page_token and has_labels(each.record.labels, request.labels)
            if is_due and not page.add(_describe(each), token):
                break
        return pb.ListCheckpointsResponse(checkpoints=page.items, next_page_token=page.next_token)

    async def delete_checkpoint(
        self, request: pb.DeleteCheckpointRequest, caller: Caller
    ) -> pb.DeleteCheckpointResponse:
        await self._checkpoints.delete(request.checkpoint_id, caller.tenant)
        return pb.DeleteCheckpointResponse()


def _position(stored: StoredCheckpoint) -> str:
    """Sorts the newest first."""
    age = _END_OF_TIME_MICROSECONDS - int(stored.record.create_time * 1e6)
    return f"{age:016x}{stored.record.id}"


def _describe(stored: StoredCheckpoint) -> pb.Checkpoint:
    record = stored.record
    described = pb.Checkpoint(
        id=record.id,
        size_bytes=record.size_bytes,
        labels=record.labels,
        sandbox_id=record.sandbox_id,
        spec=record.spec,
        request_id=record.request_id,
        process_count=record.process_count,
        image_id=record.image.info.id if record.image else "",
    )
    described.create_time.FromNanoseconds(int(record.create_time * 1e9))
    described.expire_time.FromNanoseconds(int(stored.expire_time * 1e9))
    described.ttl.FromNanoseconds(round(record.ttl * 1e9))
    return described
