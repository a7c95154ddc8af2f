"""Makes fresh sandboxes: empty, with the untouched workspace, or from a checkpoint.

Every call here has a fixed id, so after a crash the same steps attach to what is already done.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from google.protobuf.duration_pb2 import Duration

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.store.leases import SandboxRef
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.sandbox_connection import SandboxLostError
from agent_service.workspace.sandbox_services import SandboxClients
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, ResourceExhaustedError
from workcell.sandbox import v1 as sandbox_pb

T = TypeVar("T")

DEFAULT_COMMAND_LIMIT = Duration(seconds=15 * 60)
# For a task whose store is gone, so that nobody deletes it. A branch can do without it.
LEASED_CHECKPOINT_TTL = Duration(seconds=60 * 60)
MAX_TRIES = 3
FULL_RETRY_SECONDS = 1.0


def command_limit(asked: Duration) -> Duration:
    return asked if asked.ByteSize() else DEFAULT_COMMAND_LIMIT


@dataclass(frozen=True)
class Untouched:
    sandbox: SandboxHandle
    purpose: str
    """Unique within the task, and the same after a crash."""
    base: str
    """The snapshot of the untouched workspace."""


class Cleaner(Protocol):
    """What a task may ask of the janitor."""

    def wake(self, task_id: str) -> None:
        """Says that one of the task's sandboxes is due for deletion."""

    def make_room(self) -> None:
        """Gives up the sandboxes that are kept for continuations, as a running task needs one."""


WhenFull = Callable[[], Awaitable[bool]]
"""Hears that there is no room. True means that some will come, so the wait starts again."""


async def with_room(
    create: Callable[[], Awaitable[T]],
    janitor: Cleaner,
    seconds: float,
    when_full: WhenFull | None = None,
) -> T:
    """Tries to create a sandbox again and again, while the service or the tenant has no room."""
    loop = asyncio.get_running_loop()
    give_up = loop.time() + seconds
    while True:
        try:
            return await create()
        except ResourceExhaustedError:
            if when_full and await when_full():
                give_up = loop.time() + seconds
            if loop.time() > give_up:
                raise
            janitor.make_room()
            await asyncio.sleep(FULL_RETRY_SECONDS)


@dataclass
class Provisioner:
    _journal: Journal
    _request: pb.RunTaskRequest
    _sandboxes: SandboxClients
    _janitor: Cleaner
    when_full: WhenFull | None = None
    _creating: asyncio.Future[Any] | None = None

    async def settled(self) -> None:
        """Waits for a sandbox that a cancelled caller had asked for."""
        if self._creating:
            await asyncio.gather(self._creating, return_exceptions=True)

    def stop(self) -> None:
        if self._creating:
            self._creating.cancel()

    def sandbox(self, ref: SandboxRef) -> SandboxHandle:
        claim = self._journal.claim
        return self._sandboxes.sandbox(claim.tenant, ref, claim.epoch, self._journal.confirm)

    async def release(self, sandbox: SandboxHandle) -> None:
        await self._sandboxes.leases.release(self._journal.claim, sandbox.ref)
        self._janitor.wake(self._journal.claim.task_id)

    async def release_all_but(self, kept: SandboxHandle | None) -> None:
        ref = kept.ref if kept else None
        await self._sandboxes.leases.release_all_but(self._journal.claim, ref)
        self._janitor.wake(self._journal.claim.task_id)

    async def leased_checkpoint(self, sandbox: SandboxHandle) -> str:
        """It lasts no longer than the task, and is refused if a process runs there."""
        claim = self._journal.claim
        request = sandbox_pb.CreateCheckpointRequest(
            request_id=f"{claim.task_id}-{sandbox.ref.id}",
            ttl=LEASED_CHECKPOINT_TTL,
            require_no_processes=True,
        )
        return await self._to_the_end(self._sandboxes.leased_checkpoint(claim, sandbox, request))

    async def with_empty(
        self,
        purpose: str,
        spec: sandbox_pb.SandboxSpec,
        work: Callable[[SandboxHandle], Awaitable[T]],
    ) -> T:
        """Does the work in a new sandbox, and starts over in another if that one is lost."""
        for tries_left in reversed(range(MAX_TRIES)):
            try:
                sandbox = await self._create(purpose, spec)
                return await work(sandbox)
            except SandboxLostError:
                continue
            except FailedPreconditionError as error:
                if error.reason == "GUEST_OUTDATED":  # made before an upgrade, and has no work yet
                    with suppress(SandboxLostError):
                        await sandbox.delete()
                elif error.reason != "SANDBOX_FAILED" or not tries_left:  # lost as it started
                    raise
        raise TaskFailedError(
            "SANDBOX_LOST",
            f"{MAX_TRIES} new sandboxes in a row were lost. See the sandbox service's log.",
        )

    async def with_untouched(
        self,
        purpose: str,
        work: Callable[[Untouched], Awaitable[T]],
        *,
        offline: bool = False,
        toolchains: Sequence[str] = (),
    ) -> T:
        spec = sandbox_pb.SandboxSpec()
        spec.CopyFrom(self._request.sandbox)
        spec.toolchains.extend(toolchains)
        # Another spec needs another request id.
        variant = f"-{hashlib.sha256(repr(toolchains).encode()).hexdigest()[:8]}" * bool(toolchains)
        if offline:
            spec.ClearField("allowed_hosts")

        async def upload_and_work(sandbox: SandboxHandle) -> T:
            if artifact_id := self._journal.state.workspace_artifact_id:
                upload = sandbox_pb.UploadArchiveRequest(unwrap=True, operation_id="workspace")
                archive = partial(self._journal.read_artifact, artifact_id)
                await sandbox.upload_archive(upload, archive)
            base = (await sandbox.snapshot(operation_id="untouched")).snapshot_id
            return await work(Untouched(sandbox, purpose, base))

        return await self.with_empty(purpose + variant, spec, upload_and_work)

    async def fork(
        self, purpose: str, checkpoint_id: str, *, offline: bool, may_wait: bool = True
    ) -> SandboxHandle:
        """A sandbox with the task's spec and the checkpoint's files, at the task's service."""
        spec = self.fork_spec(checkpoint_id, offline=offline)
        return await self._create(f"{purpose}-from-{checkpoint_id}", spec, may_wait=may_wait)

    def fork_spec(self, checkpoint_id: str, *, offline: bool) -> sandbox_pb.SandboxSpec:
        spec = sandbox_pb.SandboxSpec()
        spec.CopyFrom(self._request.sandbox)
        spec.checkpoint_id = checkpoint_id
        for inherited in ("image", "toolchains"):  # the checkpoint's may say more
            spec.ClearField(inherited)
        if offline:
            spec.ClearField("allowed_hosts")
        return spec

    async def _create(
        self, purpose: str, spec: sandbox_pb.SandboxSpec, *, may_wait: bool = True
    ) -> SandboxHandle:
        claim, branch = self._journal.claim, self._journal.branch
        purpose = f"branch-{branch}-{purpose}" if branch else purpose
        request = sandbox_pb.CreateSandboxRequest(
            request_id=f"{claim.task_id}{claim.generation}-{purpose}", spec=spec
        )
        named = self._request.sandbox.checkpoint_id
        is_callers_fork = bool(named) and named == spec.checkpoint_id

        async def create() -> SandboxRef:
            creating = self._sandboxes.create(
                claim, request, self._journal.confirm, is_callers_fork=is_callers_fork
            )
            return await self._to_the_end(creating)

        patience = (self._sandboxes.timeout_seconds, self.when_full) if may_wait else (0, None)
        return self.sandbox(await with_room(create, self._janitor, *patience))

    async def _to_the_end(self, creating: Awaitable[T]) -> T:
        """Cancelled halfway, it could commit a lease after the task's end released all."""
        self._creating = future = asyncio.ensure_future(creating)
        return await asyncio.shield(future)
