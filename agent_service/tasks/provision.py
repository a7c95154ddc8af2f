"""Makes fresh sandboxes: the untouched workspace, then the set-up.

Every call here has a fixed id, so after a crash the same steps attach to what is already done.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from google.protobuf.duration_pb2 import Duration

from agent_service.interruptions import TaskFailedError
from agent_service.sandboxes import Sandbox, SandboxLostError
from agent_service.services import Services
from agent_service.store.holdings import SandboxRef
from agent_service.tasks.commands import run_command
from agent_service.tasks.details import Detail
from agent_service.tasks.journal import Journal
from agent_service.tools.output import head_and_tail
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, ResourceExhaustedError
from workcell.sandbox import v1 as sandbox_pb

T = TypeVar("T")

DEFAULT_COMMAND_LIMIT = Duration(seconds=15 * 60)
MAX_TRIES = 3
FULL_RETRY_SECONDS = 1.0
QUOTED_CHARS = 1500


def command_limit(asked: Duration) -> Duration:
    return asked if asked.ByteSize() else DEFAULT_COMMAND_LIMIT


@dataclass(frozen=True)
class Prepared:
    sandbox: Sandbox
    base: str
    """The snapshot of the untouched workspace."""
    snapshot: str
    """The snapshot after the set-up."""


class Provisioner:
    def __init__(self, services: Services, journal: Journal, request: pb.RunTaskRequest) -> None:
        self._services = services
        self._journal = journal
        self._request = request
        self._creating: asyncio.Task[Sandbox] | None = None

    async def settled(self) -> None:
        """Waits for a sandbox that a cancelled caller had asked for."""
        if self._creating:
            await asyncio.gather(self._creating, return_exceptions=True)

    def stop(self) -> None:
        if self._creating:
            self._creating.cancel()

    def sandbox(self, ref: SandboxRef) -> Sandbox:
        journal, sandboxes = self._journal, self._services.sandboxes
        return sandboxes.sandbox(journal.claim.tenant, ref, journal.claim.epoch, journal.confirm)

    async def release(self, sandbox: Sandbox) -> None:
        await self._services.store.holdings.release(self._journal.claim, sandbox.ref)
        self._services.janitor.wake()

    async def with_empty(
        self, purpose: str, spec: sandbox_pb.SandboxSpec, work: Callable[[Sandbox], Awaitable[T]]
    ) -> T:
        """Does the work in a new sandbox, and starts over in another if that one is lost."""
        for tries_left in reversed(range(MAX_TRIES)):
            try:
                return await work(await self._create(purpose, spec))
            except SandboxLostError:
                continue
            except FailedPreconditionError as error:
                if error.reason != "SANDBOX_FAILED" or not tries_left:  # lost as it started
                    raise
        raise TaskFailedError(
            "SANDBOX_LOST",
            f"{MAX_TRIES} new sandboxes in a row were lost. See the sandbox service's log.",
        )

    async def with_prepared(
        self, purpose: str, work: Callable[[Prepared], Awaitable[T]], *, offline: bool = False
    ) -> T:
        spec = sandbox_pb.SandboxSpec()
        spec.CopyFrom(self._request.sandbox)
        if offline:
            spec.ClearField("allowed_hosts")

        async def prepare_and_work(sandbox: Sandbox) -> T:
            return await work(await self._prepare(purpose, sandbox))

        return await self.with_empty(purpose, spec, prepare_and_work)

    async def _create(self, purpose: str, spec: sandbox_pb.SandboxSpec) -> Sandbox:
        claim = self._journal.claim
        request = sandbox_pb.CreateSandboxRequest(
            request_id=f"{claim.task_id}{claim.generation}-{purpose}", spec=spec
        )
        loop = asyncio.get_running_loop()
        give_up = loop.time() + self._services.settings.sandbox_patience_seconds
        while True:
            try:
                # Cancelled halfway, it would leave a sandbox that the janitor doesn't know of.
                self._creating = asyncio.create_task(self._create_and_hold(request))
                return await asyncio.shield(self._creating)
            except ResourceExhaustedError:
                if loop.time() > give_up:
                    raise
                self._services.janitor.make_room()
                await asyncio.sleep(FULL_RETRY_SECONDS)

    async def _create_and_hold(self, request: sandbox_pb.CreateSandboxRequest) -> Sandbox:
        claim = self._journal.claim
        ref = await self._services.sandboxes.create(claim, request, self._journal.confirm)
        await self._services.store.holdings.hold(claim, ref)
        return self.sandbox(ref)

    async def _prepare(self, purpose: str, sandbox: Sandbox) -> Prepared:
        if artifact_id := self._journal.state.workspace_artifact_id:
            upload = sandbox_pb.UploadArchiveRequest(unwrap=True, operation_id="workspace")
            await sandbox.send("UploadArchive", upload, partial(self._journal.read, artifact_id))
        base = (await sandbox.snapshot(operation_id="untouched")).snapshot_id
        if not self._request.setup:
            return Prepared(sandbox, base, base)
        for number, command in enumerate(self._request.setup, 1):
            await self._set_up(sandbox, command, f"{purpose}-setup-{number}")
        after = await sandbox.snapshot(
            new_files=sandbox_pb.NEW_FILES_EXCLUDE, operation_id="prepared"
        )
        return Prepared(sandbox, base, after.snapshot_id)

    async def _set_up(self, sandbox: Sandbox, command: str, key: str) -> None:
        request = self._request
        execution = sandbox_pb.ExecRequest(
            exec_id=key,
            command=command,
            env=request.setup_secrets,
            allowed_hosts=[*request.sandbox.allowed_hosts, *request.setup_allowed_hosts],
            # A process that outlived the set-up would keep its secrets readable in /proc.
            kill_descendants=bool(request.setup_secrets),
            timeout=command_limit(request.setup_timeout),
        )
        ran = await run_command(self._journal, sandbox, execution)
        await self._journal.append(pb.Event(setup=ran.report(command)), Detail(key=key))
        if ran.passed:
            return
        cure = "Correct the command, or use an image that has what it needs."
        if ran.exit.reason == sandbox_pb.EXIT_REASON_TIMEOUT:
            cure = "Raise setup_timeout."
        elif ran.exit.reason != sandbox_pb.EXIT_REASON_EXITED:
            cure = "Raise the sandbox's limits."
        elif ran.exit.refused_hosts or not execution.allowed_hosts:
            cure += " If it needs the network, name its hosts in setup_allowed_hosts."
        raise TaskFailedError(
            "SETUP_FAILED",
            f"The set-up command `{command}` failed. {cure}\n"
            + head_and_tail(ran.text(), QUOTED_CHARS),
        )
