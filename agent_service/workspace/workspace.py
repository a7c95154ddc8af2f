"""The sandbox that a task's tools run in, and the stored changes that it can be rebuilt from."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from agent_service.interruptions import Interruption
from agent_service.journal.journal import Journal
from agent_service.journal.metadata import AttachedSandbox, EventMetadata, Files
from agent_service.proto_values import duration
from agent_service.store.leases import SandboxLeases, SandboxRef
from agent_service.workspace.cache import misses
from agent_service.workspace.cache.setup_cache import SetupCache, SharedCache
from agent_service.workspace.changes import undo
from agent_service.workspace.choosing import Chooser, Chosen, PatchedSetupError
from agent_service.workspace.package_managers import LockUpdate, lock_updates
from agent_service.workspace.patches import names, read_patch, store_diff, too_large
from agent_service.workspace.provision import Provisioner, Untouched
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.sandbox_connection import SandboxLostError
from agent_service.workspace.services import ServiceError, start_services
from agent_service.workspace.setup import Setup
from workcell._server.logs import log
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, NotFoundError, WorkcellError
from workcell.sandbox import v1 as sandbox_pb

T = TypeVar("T")
Operation = Callable[[SandboxHandle], Awaitable[T]]

MAX_PATHS_IN_EVENT = 100


@dataclass(frozen=True)
class Prepared:
    """A fresh sandbox that has the stored changes, and has run the setup."""

    sandbox: SandboxHandle
    base: str
    snapshot: str
    patched_setup: bool = False


class Workspace:
    def __init__(
        self,
        journal: Journal,
        request: pb.RunTaskRequest,
        provisioner: Provisioner,
        leases: SandboxLeases,
        shared_cache: SharedCache,
    ) -> None:
        self.journal = journal
        self.state = journal.state
        self.request = request
        self.provisioner = provisioner
        self.chooser = Chooser(journal, request, provisioner)
        self.setup = Setup(journal, request)
        self.cache = SetupCache(
            shared_cache, journal, request, provisioner, self.chooser, self.setup
        )
        self.excluded_paths: list[str] = []
        self._leases = leases
        self._building = asyncio.Lock()
        self._saving = asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None

    def current(self) -> SandboxHandle | None:
        attached = self.state.sandbox
        if not attached or attached.inherited:
            return None
        return self.provisioner.sandbox(SandboxRef(attached.id, attached.address))

    async def attach(self, parent_task_id: str) -> None:
        """Fences earlier workers out of the journal's sandbox, or finds that it is gone."""
        if not (attached := self.state.sandbox):
            return
        sandbox = self.provisioner.sandbox(SandboxRef(attached.id, attached.address))
        try:
            if not await self._leases.take(self.journal.claim, sandbox.ref, parent_task_id):
                await self.lose(sandbox)  # to another continuation, or by a restore from a backup
            elif not attached.inherited:
                await sandbox.touch()
            elif (await sandbox.snapshot()).snapshot_id == attached.snapshot:
                await self._announce(attached.model_copy(update={"inherited": False}))
            else:
                await self.lose(sandbox)
        except SandboxLostError:
            await self.lose(sandbox)

    async def ready(self) -> SandboxHandle:
        """The task's sandbox, which is built when it is first needed."""
        async with self._building:
            while not (sandbox := self.current()):
                purpose = f"workspace-{self.state.sandbox_changed_at}"
                if not await self._fork(f"{purpose}-fork"):
                    await self.with_prepared(purpose, self.adopt)
            return sandbox

    async def _fork(self, purpose: str) -> bool:
        """Starts a branch's sandbox from its task's checkpoint, if there is one that will do."""
        if not (source := self.state.fork_source):
            return False
        spec = self.provisioner.fork_spec(source.checkpoint_id, offline=False)

        async def start(sandbox: SandboxHandle) -> None:
            fresh, snapshot = Untouched(sandbox, purpose, source.base), source.snapshot
            if source.is_untouched and self.state.files:
                snapshot = await self._restore(fresh)
            with suppress(ServiceError):  # it has started before, so the agent can fix that
                await self._start_services(fresh)
            await self.adopt(Prepared(sandbox, source.base, snapshot, source.patched_setup))

        try:
            await self.provisioner.with_empty(purpose, spec, start)
        except NotFoundError as error:  # it has expired, or is on a machine that the task has left
            if error.reason != "CHECKPOINT_NOT_FOUND":
                raise
            return False
        return True

    async def try_setup(self) -> None:
        """Shows that it is cached or still works, even if the task has inherited a sandbox."""

        async def discard(prepared: Prepared) -> None:
            await self.provisioner.release(prepared.sandbox)

        if self.current():
            await self.with_prepared(f"retried-{self.journal.claim.epoch}", discard, offline=True)
        else:
            await self.ready()

    async def use(self, operation: Operation[T], *, may_replace: bool = True) -> T:
        """Runs it in the task's sandbox. A `SandboxLostError` has been journaled already."""
        sandbox = await self.ready()
        try:
            return await operation(sandbox)
        except SandboxLostError:
            await self.lose(sandbox)
            raise
        except FailedPreconditionError as error:
            if error.reason != "GUEST_OUTDATED" or not may_replace:
                raise
        # It dates from before an upgrade, and refused before it had done anything.
        await self.save(everything=True)
        await self.lose(sandbox)
        return await self.use(operation, may_replace=False)

    @property
    def _attached(self) -> AttachedSandbox:
        assert self.state.sandbox
        return self.state.sandbox

    async def with_prepared(
        self,
        purpose: str,
        work: Callable[[Prepared], Awaitable[None]],
        *,
        offline: bool = False,
        services: bool = True,
    ) -> None:
        async def patch_first(fresh: Chosen) -> None:
            await work(await self._patch_and_set_up(fresh, services=services))

        async def patch_after(fresh: Untouched, snapshot: str) -> None:
            snapshot = await self._restore(fresh) if self.state.files else snapshot
            try:
                if services:
                    await self._start_services(fresh)
            except ServiceError as error:
                if not self.state.files:  # or else the agent needs a sandbox in which to fix that
                    raise error.as_task_failure() from None
            await work(Prepared(fresh.sandbox, fresh.base, snapshot))

        if self.state.patched_setup:
            with suppress(PatchedSetupError):  # the agent needs a sandbox in which to fix that
                return await self.chooser.with_chosen(
                    f"{purpose}-contained", patch_first, offline=offline, for_patch=True
                )
        return await self.cache.with_set_up(purpose, patch_after, offline=offline)

    async def set_up_again(self, purpose: str, key: str, *, update_locks: bool) -> None:
        """Moves to a new sandbox, since the old one may hold what the setup's secrets fetched."""
        await self.save(everything=True)
        if too_large(self.state.files):
            raise PatchedSetupError(
                "Some of your changes are too large to keep. Move them to /tmp first."
            )
        locks = await self._lock_updates() if update_locks else []

        async def move(fresh: Chosen) -> None:
            prepared, old = await self._patch_and_set_up(fresh, locks), self.current()
            await self.adopt(prepared, key)
            if old:
                await self.provisioner.release(old)

        async with self._building:
            await self.chooser.with_chosen(purpose, move, for_patch=True)

    async def _lock_updates(self) -> list[LockUpdate]:
        try:
            return await self.use(
                lambda sandbox: lock_updates(sandbox, self._attached.snapshot, self.state.files)
            )
        except SandboxLostError:
            raise PatchedSetupError("The sandbox was lost during this call. Try again.") from None

    async def _patch_and_set_up(
        self, fresh: Chosen, locks: Sequence[LockUpdate] = (), *, services: bool = True
    ) -> Prepared:
        sandbox, setup = fresh.sandbox, self.setup
        try:
            await setup.refuse_copied_secrets()
            await self.cache.note_miss(fresh, misses.PATCHED)
            hosts = await setup.download_hosts(fresh)
            snapshot = await self._restore(fresh)
            if locks:  # What these write is the agent's own change, which the next save finds.
                updates = [lock.command_for(fresh.setup.steps) for lock in locks]
                commands = [*fresh.setup.installers, *updates]
                await setup.run_contained(fresh, hosts, EventMetadata(), commands)
                await sandbox.snapshot(operation_id="locked")
            await setup.run_contained(fresh, hosts, EventMetadata())
            if services:
                await self._start_services(fresh)
        except PatchedSetupError:
            await self.provisioner.release(sandbox)
            raise
        exclude = sandbox_pb.NEW_FILES_EXCLUDE_CHANGES
        await sandbox.snapshot(new_files=exclude, operation_id="prepared")
        return Prepared(sandbox, fresh.base, snapshot, patched_setup=True)

    async def _start_services(self, fresh: Untouched) -> None:
        """Like the setup's, the files that they write as they start stay out of the patch."""
        if self.request.services:
            try:
                await start_services(self.journal, self.request, fresh, EventMetadata())
            except ServiceError:
                await _exclude_changes(fresh)
                raise
            await _exclude_changes(fresh)

    async def _restore(self, fresh: Untouched) -> str:
        """Applies the stored changes, once, and gives the snapshot."""
        patch = partial(read_patch, self.journal, self.state.files)
        await fresh.sandbox.apply_patch(fresh.base, patch, operation_id="restore")
        return (await fresh.sandbox.snapshot(operation_id="restored")).snapshot_id

    async def adopt(self, prepared: Prepared, key: str = "") -> None:
        attached = AttachedSandbox(
            id=prepared.sandbox.ref.id,
            address=prepared.sandbox.ref.address,
            base=prepared.base,
            snapshot=prepared.snapshot,
            patched_setup=prepared.patched_setup,
        )
        await self._announce(attached, key)

    async def _announce(self, attached: AttachedSandbox, key: str = "") -> None:
        change = pb.SandboxChanged(sandbox_id=attached.id, state=pb.SANDBOX_STATE_READY)
        await self.journal.append(
            pb.Event(sandbox_changed=change), EventMetadata(sandbox=attached, key=key)
        )

    async def lose(self, sandbox: SandboxHandle) -> None:
        async with self._building:
            if self.state.sandbox and self.state.sandbox.id == sandbox.ref.id:
                await self._let_go(sandbox, pb.SANDBOX_STATE_LOST)

    async def give_up_sandbox(self) -> bool:
        """To make room for a second one, which is asked for only once the changes are stored."""
        if sandbox := self.current():
            await self._let_go(sandbox, pb.SANDBOX_STATE_RELEASED)
        return bool(sandbox)

    async def _let_go(self, sandbox: SandboxHandle, state: pb.SandboxState.ValueType) -> None:
        change = pb.SandboxChanged(sandbox_id=sandbox.ref.id, state=state)
        await self.journal.append(pb.Event(sandbox_changed=change))
        await self.provisioner.release(sandbox)

    async def keep_alive(self, seconds: float) -> None:
        if sandbox := self.current():
            with suppress(SandboxLostError):  # the next run finds that out
                await sandbox.touch(duration(seconds))

    def save_soon(self) -> None:
        """Stores the last step's changes during the next model turn."""

        async def save_quietly() -> None:
            with suppress(Interruption):  # the next save meets it again
                await self.save_if_possible()

        if self.state.unsaved and not (self._saver and not self._saver.done()):
            self._saver = asyncio.create_task(save_quietly())

    async def stop_saving(self) -> None:
        if self._saver:
            self._saver.cancel()
            await asyncio.wait([self._saver])

    async def save_if_possible(self, *, everything: bool = False) -> None:
        """A snapshot that fails, as on a full disk, must not keep the agent from fixing that."""
        try:
            await self.save(everything=everything)
        except Interruption:
            raise
        except WorkcellError as error:
            log.warning("snapshot_failed", reason=error.reason, message=error.message)

    async def save(self, *, everything: bool = False) -> None:
        """`everything` also finds what background processes changed."""
        async with self._saving:
            if (sandbox := self.current()) and (everything or self.state.unsaved):
                try:
                    await self._store_changes(sandbox, everything)
                except SandboxLostError:
                    await self.lose(sandbox)

    async def _store_changes(self, sandbox: SandboxHandle, everything: bool) -> None:
        state, attached = self.state, self._attached
        named = state.unsaved.values()
        paths = [] if everything or not all(named) else [path for some in named for path in some]
        through = state.unsaved_through if state.unsaved else state.sequence
        snapshot = await sandbox.snapshot(paths=paths)
        if not paths:
            self.excluded_paths = list(snapshot.excluded_paths)
        if snapshot.snapshot_id == attached.snapshot:
            state.unsaved = {}  # not worth an event: after a crash, it only means looking again
            return
        diff = sandbox_pb.DiffRequest(
            from_snapshot_id=attached.base,
            to_snapshot_id=snapshot.snapshot_id,
            changed_since_snapshot_id=attached.snapshot,
        )
        sections = await store_diff(self.journal, sandbox, diff)
        crowded_out = too_large(state.files) - sections.keys()
        made_room = None in sections.values() or too_large(state.files) & sections.keys()
        if crowded_out and made_room:
            diff.ClearField("changed_since_snapshot_id")
            sections |= await store_diff(self.journal, sandbox, diff, only=crowded_out)
        attached = attached.model_copy(update={"snapshot": snapshot.snapshot_id})
        await self.journal.append(
            pb.Event(files_changed=pb.FilesChanged(paths=names(sections, MAX_PATHS_IN_EVENT))),
            EventMetadata(sections=sections, sandbox=attached, through=through),
        )

    async def revert(self, paths: Collection[str]) -> None:
        """Puts these files back as they were in the untouched workspace."""
        with suppress(SandboxLostError):
            await self.use(
                lambda sandbox: undo(sandbox, self._attached.snapshot, self._attached.base, paths)
            )
        await self.save(everything=True)

    async def between(self, before: Files, after: Files) -> Files:
        """The change from one stored state to another."""
        if not before or before == after:
            return {} if before else after
        sandbox, attached = await self.ready(), self._attached
        start, end = [
            await sandbox.apply_patch(
                attached.base, partial(read_patch, self.journal, files), snapshot_only=True
            )
            for files in (before, after)
        ]
        diff = sandbox_pb.DiffRequest(from_snapshot_id=start, to_snapshot_id=end)
        sections = await store_diff(self.journal, sandbox, diff)
        return {
            path: section for path, section in sections.items() if section and section.artifact_id
        }


async def _exclude_changes(fresh: Untouched) -> None:
    exclude = sandbox_pb.NEW_FILES_EXCLUDE_CHANGES
    await fresh.sandbox.snapshot(new_files=exclude, operation_id="services")
