"""The sandbox that a task's tools run in, and the stored changes that it can be rebuilt from."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import suppress
from functools import partial

import structlog

from agent_service.interruptions import Interruption
from agent_service.sandboxes import Sandbox, SandboxLostError
from agent_service.store.holdings import Holdings, SandboxRef
from agent_service.tasks.details import Detail, Files, Held
from agent_service.tasks.journal import Journal
from agent_service.tasks.patches import names, read_patch, store_diff, too_large
from agent_service.tasks.provision import Prepared, Provisioner
from agent_service.tasks.rewriting import duration
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError
from workcell.sandbox import v1 as sandbox_pb

MAX_PATHS_IN_EVENT = 100

log = structlog.get_logger()


class Workspace:
    def __init__(self, journal: Journal, provisioner: Provisioner, holdings: Holdings) -> None:
        self.excluded_paths: list[str] = []
        self._journal = journal
        self._state = journal.state
        self._provisioner = provisioner
        self._holdings = holdings
        self._building = asyncio.Lock()
        self._saving = asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None

    def current(self) -> Sandbox | None:
        held = self._state.sandbox
        if not held or held.inherited:
            return None
        return self._provisioner.sandbox(SandboxRef(held.id, held.address))

    async def attach(self, parent_task_id: str) -> None:
        """Fences earlier workers out of the journal's sandbox, or finds that it is gone."""
        if not (held := self._state.sandbox):
            return
        sandbox = self._provisioner.sandbox(SandboxRef(held.id, held.address))
        try:
            if not await self._holdings.take(self._journal.claim, sandbox.ref, parent_task_id):
                await self.lose(sandbox)  # to another continuation, or by a restore from a backup
            elif not held.inherited:
                await sandbox.call("GetSandbox", sandbox_pb.GetSandboxRequest())
            elif (await sandbox.snapshot()).snapshot_id == held.snapshot:
                await self._announce(held.model_copy(update={"inherited": False}))
            else:
                await self.lose(sandbox)
        except SandboxLostError:
            await self.lose(sandbox)

    async def ready(self) -> Sandbox:
        """The task's sandbox, which is built when it is first needed."""
        async with self._building:
            while not (sandbox := self.current()):
                purpose = f"work-{self._state.sandbox_changed_at}"
                await self._provisioner.with_prepared(purpose, self.adopt)
            return sandbox

    async def restore(self, prepared: Prepared) -> str:
        """Applies the stored changes to a fresh sandbox, once, and gives its snapshot."""
        if not self._state.files:
            return prepared.snapshot
        patch = partial(read_patch, self._journal, self._state.files)
        await prepared.sandbox.apply_patch(prepared.base, patch, operation_id="restore")
        return (await prepared.sandbox.snapshot(operation_id="restored")).snapshot_id

    async def adopt(self, prepared: Prepared) -> None:
        snapshot, ref = await self.restore(prepared), prepared.sandbox.ref
        await self._announce(
            Held(id=ref.id, address=ref.address, base=prepared.base, snapshot=snapshot)
        )

    async def _announce(self, held: Held) -> None:
        change = pb.SandboxChanged(sandbox_id=held.id, state=pb.SANDBOX_STATE_READY)
        await self._journal.append(pb.Event(sandbox_changed=change), Detail(sandbox=held))

    async def lose(self, sandbox: Sandbox) -> None:
        async with self._building:
            if self._state.sandbox and self._state.sandbox.id == sandbox.ref.id:
                change = pb.SandboxChanged(sandbox_id=sandbox.ref.id, state=pb.SANDBOX_STATE_LOST)
                await self._journal.append(pb.Event(sandbox_changed=change))
                await self._provisioner.release(sandbox)

    async def keep_alive(self, seconds: float) -> None:
        if sandbox := self.current():
            request = sandbox_pb.GetSandboxRequest(keep_alive=duration(seconds))
            with suppress(SandboxLostError):  # the next run finds that out
                await sandbox.call("GetSandbox", request)

    def save_soon(self) -> None:
        """Stores the last step's changes while the model thinks."""

        async def save_quietly() -> None:
            with suppress(Interruption):  # the next save meets it again
                await self.save_if_possible()

        if self._state.unsaved and not (self._saver and not self._saver.done()):
            self._saver = asyncio.create_task(save_quietly())

    async def stop_saving(self) -> None:
        if self._saver:
            self._saver.cancel()
            await asyncio.wait([self._saver])

    async def save_if_possible(self, *, everything: bool = False) -> None:
        """A snapshot that fails, as on a full disk, must not keep the agent from mending that."""
        try:
            await self.save(everything=everything)
        except Interruption:
            raise
        except WorkcellError as error:
            log.warning("snapshot_failed", reason=error.reason, message=error.message)

    async def save(self, *, everything: bool = False) -> None:
        """`everything` also finds what background processes changed."""
        async with self._saving:
            if (sandbox := self.current()) and (everything or self._state.unsaved):
                try:
                    await self._store_changes(sandbox, everything)
                except SandboxLostError:
                    await self.lose(sandbox)

    async def _store_changes(self, sandbox: Sandbox, everything: bool) -> None:
        state, held = self._state, self._state.sandbox
        assert held
        named = state.unsaved.values()
        paths = [] if everything or not all(named) else [path for some in named for path in some]
        through = state.unsaved_through if state.unsaved else state.sequence
        snapshot = await sandbox.snapshot(paths=paths)
        if not paths:
            self.excluded_paths = list(snapshot.excluded_paths)
        if snapshot.snapshot_id == held.snapshot:
            state.unsaved = {}  # not worth an event: after a crash, it only means looking again
            return
        diff = sandbox_pb.DiffRequest(
            from_snapshot_id=held.base,
            to_snapshot_id=snapshot.snapshot_id,
            changed_since_snapshot_id=held.snapshot,
        )
        sections = await store_diff(self._journal, sandbox, diff)
        crowded_out = too_large(state.files) - sections.keys()
        if crowded_out and too_large(state.files) & sections.keys():  # they may fit now
            diff.ClearField("changed_since_snapshot_id")
            sections |= await store_diff(self._journal, sandbox, diff, only=crowded_out)
        held = held.model_copy(update={"snapshot": snapshot.snapshot_id})
        await self._journal.append(
            pb.Event(files_changed=pb.FilesChanged(paths=names(sections, MAX_PATHS_IN_EVENT))),
            Detail(sections=sections, sandbox=held, through=through),
        )

    async def revert(self, paths: Collection[bytes]) -> None:
        """Puts these files back as they were in the untouched workspace."""
        sandbox, held = await self.ready(), self._state.sandbox
        assert held

        async def undoing(replies: AsyncIterator[sandbox_pb.DiffResponse]) -> list[bytes]:
            return [reply.data async for reply in replies if reply.path in paths]

        async def patch() -> AsyncGenerator[bytes, None]:
            for piece in pieces:
                yield piece

        backwards = sandbox_pb.DiffRequest(from_snapshot_id=held.snapshot, to_snapshot_id=held.base)
        try:
            pieces = await sandbox.read("Diff", backwards, undoing)
            await sandbox.apply_patch(held.snapshot, patch)
        except SandboxLostError:
            await self.lose(sandbox)
        await self.save(everything=True)

    async def between(self, before: Files, after: Files) -> Files:
        """The change from one stored state to another."""
        if not before or before == after:
            return {} if before else after
        sandbox, held = await self.ready(), self._state.sandbox
        assert held
        start, end = [
            await sandbox.apply_patch(
                held.base, partial(read_patch, self._journal, files), snapshot_only=True
            )
            for files in (before, after)
        ]
        diff = sandbox_pb.DiffRequest(from_snapshot_id=start, to_snapshot_id=end)
        sections = await store_diff(self._journal, sandbox, diff)
        return {
            path: section for path, section in sections.items() if section and section.artifact_id
        }
