"""The calls for what tasks leave behind them: governance notes and memory."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from sqlalchemy import Row

from agent_service.api.base import Api
from agent_service.api.tasks import MAX_PAGE_BYTES
from agent_service.request_rules import check_id, require
from agent_service.store.memories import Space
from workcell._server.auth import Caller
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError

MAX_PAGE_SIZE = 500


class RecordsApi(Api):
    async def list_notes(
        self, request: pb.ListNotesRequest, caller: Caller
    ) -> pb.ListNotesResponse:
        require(request.proposal_id, "proposal_id is empty. Name the proposal.")
        check_id("proposal_id", request.proposal_id)
        rows, token = await _page(
            request, lambda *page: self.store.notes.page(caller.tenant, request.proposal_id, *page)
        )
        return pb.ListNotesResponse(notes=[row.text for row in rows], next_page_token=token)

    async def list_memory_entries(
        self, request: pb.ListMemoryEntriesRequest, caller: Caller
    ) -> pb.ListMemoryEntriesResponse:
        space = _space(caller, request.memory)
        rows, token = await _page(request, lambda *page: self.store.memories.page(space, *page))
        reply = pb.ListMemoryEntriesResponse(next_page_token=token)
        for row in rows:
            entry = reply.entries.add(id=row.key, text=row.text, task_id=row.task_id)
            entry.create_time.FromMicroseconds(int(row.created_at * 1e6))
            entry.use_time.FromMicroseconds(int(row.used_at * 1e6))
        return reply

    async def delete_memory_entry(
        self, request: pb.DeleteMemoryEntryRequest, caller: Caller
    ) -> pb.DeleteMemoryEntryResponse:
        check_id("entry_id", request.entry_id)
        if not await self.store.memories.delete(_space(caller, request.memory), request.entry_id):
            raise NotFoundError(
                "ENTRY_NOT_FOUND", "That memory has no such entry. ListMemoryEntries gives the ids."
            )
        return pb.DeleteMemoryEntryResponse()


def _space(caller: Caller, name: str) -> Space:
    require(name, "memory is empty. Name the space, as a task's request does.")
    check_id("memory", name)
    return Space(caller.tenant, name)


async def _page(
    request: pb.ListNotesRequest | pb.ListMemoryEntriesRequest,
    read: Callable[[int, int], Awaitable[Sequence[Row[Any]]]],
) -> tuple[Sequence[Row[Any]], str]:
    """The rows that fit one reply, and the next page's token. `read` takes an id and a limit."""
    require(request.page_size >= 0, "page_size can't be negative.")
    require(
        re.fullmatch(r"[0-9]{0,18}", request.page_token),
        "page_token must be the next_page_token of the previous page.",
    )
    size = min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
    rows, room = await read(int(request.page_token or 0), size + 1), MAX_PAGE_BYTES
    for count, row in enumerate(rows):
        room -= len(row.text.encode())
        if count == size or room < 0:
            return rows[:count], str(rows[count - 1].id)
    return rows, ""
