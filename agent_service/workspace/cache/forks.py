"""Starts a sandbox from an entry, and gives it the task's own untouched workspace."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from agent_service.journal.journal import Journal
from agent_service.journal.metadata import CachedSetup
from agent_service.workspace.cache import misses
from agent_service.workspace.cache.calling import call
from agent_service.workspace.cache.entries import Facts
from agent_service.workspace.cache.misses import CacheMissError, refusals_as_misses
from agent_service.workspace.cache.programs import inventory
from agent_service.workspace.provision import MAX_TRIES, Provisioner, Untouched
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.sandbox_connection import SandboxLostError
from workcell.sandbox import v1 as sandbox_pb

T = TypeVar("T")


@dataclass(frozen=True)
class Fork(Untouched):
    """It is as if the setup had just run here."""

    source: CachedSetup
    facts: Facts


class UnusableEntryError(CacheMissError):
    """No sandbox for this task can be made from the entry."""


@dataclass(frozen=True)
class Forks:
    _journal: Journal
    _provisioner: Provisioner

    async def with_fork(
        self,
        purpose: str,
        source: CachedSetup,
        work: Callable[[Fork], Awaitable[T]],
        *,
        offline: bool,
    ) -> T:
        """Starts over in another if it is lost. If the work misses, the fork is released."""
        for _ in range(MAX_TRIES):
            sandbox, fork = None, None
            try:
                with refusals_as_misses():
                    sandbox = await self._provisioner.fork(
                        purpose, source.checkpoint_id, offline=offline
                    )
                    await self._update(sandbox, source)
                    fork = Fork(sandbox, purpose, source.base, source, await Facts.read(sandbox))
                return await work(fork)
            except SandboxLostError:
                continue
            except CacheMissError as error:
                if sandbox:
                    await self._provisioner.release(sandbox)
                raise error if fork else UnusableEntryError(error.miss) from None
        raise UnusableEntryError(misses.MISMATCH)

    async def _update(self, sandbox: SandboxHandle, source: CachedSetup) -> None:
        """Nothing may remain of the files that it replaces, which were another task's."""
        if source.updated_content:
            if artifact_id := self._journal.state.workspace_artifact_id:
                upload = sandbox_pb.UploadArchiveRequest(
                    path=inventory.INCOMING,
                    unwrap=True,
                    operation_id="workspace",
                    allow_outside_workspace=True,
                )
                archive = partial(self._journal.read_artifact, artifact_id)
                await sandbox.upload_archive(upload, archive)
            if await call(sandbox, "update", inventory.update) != source.updated_content:
                raise CacheMissError(misses.MISMATCH)
        snapshot = await sandbox.snapshot(
            operation_id="untouched", forget_earlier=bool(source.updated_content)
        )
        if snapshot.snapshot_id != source.base:
            raise CacheMissError(misses.MISMATCH)
