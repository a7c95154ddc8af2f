"""The RPC that says what one step changed. It is worked out when asked for, so no step pays."""

import re
from contextlib import aclosing
from urllib.parse import unquote

from agent_service.api.task_masker import task_masker
from agent_service.journal.metadata import Files, InitialState, Section
from agent_service.journal.state import State, replay
from agent_service.request_rules import require
from agent_service.store import Store
from agent_service.workspace.interdiff import interdiff
from workcell._server.auth import Caller
from workcell._server.masking import Masker
from workcell._server.offloading import offload
from workcell._server.paging import bad_page_token
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError

MAX_PAGE_SIZE = 100
MAX_PAGE_BYTES = 900 * 1024
MAX_PATCH_BYTES = 4 * 1024 * 1024
"""Of one file. A page also ends once it has compared this much."""
MAX_PATCH_LINES = 200_000

# All that `State.files` depends on.
_KINDS = (
    *("started", "rebased", "files_changed"),
    *("attempt_started", "branch_started", "branch_chosen"),
)


class StepDiffsApi:
    def __init__(self, store: Store, masker: Masker) -> None:
        self._store = store
        self._masker = masker

    async def get_step_diff(
        self, request: pb.GetStepDiffRequest, caller: Caller
    ) -> pb.GetStepDiffResponse:
        task = await self._store.tasks.get(caller.tenant, request.task_id)
        require(request.page_size >= 0, "page_size must not be negative.")
        if not re.fullmatch(r"[0-9]{0,9}", request.page_token):
            raise bad_page_token()
        before, after = await self._around(task.id, request.sequence)
        masker = await task_masker(self._store, self._masker, task.id)
        paths = await offload(_chosen, before, after, request.path, masker)

        reply, compared = pb.GetStepDiffResponse(total_size=len(paths)), 0
        start = int(request.page_token or 0)
        for path in paths[start:][: min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)]:
            old, new = [
                await self._read(caller.tenant, files.get(path)) for files in (before, after)
            ]
            compared += len(old or b"") + len(new or b"")
            if old is None or new is None:
                diff = pb.FileDiff(too_large=True)
            else:
                diff = await offload(interdiff, old, new, masker)
            diff.path = _name(path, masker)
            if reply.files and reply.ByteSize() + diff.ByteSize() > MAX_PAGE_BYTES:
                break
            reply.files.append(diff)
            if compared > MAX_PATCH_BYTES:
                break
        if (end := start + len(reply.files)) < len(paths):
            reply.next_page_token = str(end)
        return reply

    async def _around(self, task_id: str, sequence: int) -> tuple[Files, dict[str, Section | None]]:
        """The stored files just before that event, and those that it stored."""
        state = State(InitialState())
        async with aclosing(replay(self._store.events, task_id, _KINDS)) as events:
            async for event, metadata in events:
                if event.sequence == sequence and event.HasField("files_changed"):
                    own = state.forks[event.branch] if event.branch else state
                    return own.files, metadata.sections
                if event.sequence >= sequence:
                    break
                state = State(metadata.origin) if metadata.origin else state
                state.apply(event, metadata)
        raise NotFoundError(
            "EVENT_NOT_FOUND", "The task has no `files_changed` event with this sequence number."
        )

    async def _read(self, tenant: str, section: Section | None) -> bytes | None:
        """None if it is too large to compare."""
        if not section:
            return b""
        if not section.artifact_id or section.end - section.start > MAX_PATCH_BYTES:
            return None
        pieces = self._store.artifacts.read(tenant, section.artifact_id, section.start, section.end)
        patch = b"".join([piece async for piece in pieces])
        return patch if patch.count(b"\n") <= MAX_PATCH_LINES else None


def _chosen(
    before: Files, after: dict[str, Section | None], name: str, masker: Masker
) -> list[str]:
    changed = (path for path in after if after[path] or path in before)
    return sorted(path for path in changed if not name or _name(path, masker) == name)


def _name(path: str, masker: Masker) -> str:
    return masker.text(unquote(path))
