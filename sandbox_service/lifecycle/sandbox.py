"""One sandbox: its connection to the guest, its expiry and its end."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sandbox_service import messages, metrics
from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import Driver, ImageInfo, until_engine_answers, writable_folders
from sandbox_service.drivers.runtimes import names_gvisor, wrong_runtime
from sandbox_service.guest import frames
from sandbox_service.guest.frames import ProtocolError
from sandbox_service.lifecycle.environment import base_environment
from sandbox_service.transport.channel import Channel, GuestStream, Reply, interrupted
from workcell._server.logs import log
from workcell.errors import (
    FailedPreconditionError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
    WorkcellError,
)
from workcell.sandbox import v1 as pb

# A guest that takes longer than this to answer the service is given up.
ANSWER_SECONDS = 60
MAX_PING_SECONDS = 20
RECONNECT_SECONDS = 0.1
GREETING_POLL_SECONDS = 1
# The guest ends itself on time. One that doesn't is removed this much later.
EXPIRY_GRACE_SECONDS = 5
# After a call longer than this, the guest's idle timer is restarted too.
LONG_CALL_SECONDS = 0.5
# The first version of the guest that can be paused and checkpointed.
CHECKPOINTS_VERSION = 3
MAX_COUNT_DIGITS = 9

Result = TypeVar("Result")


class SandboxEndedError(Exception):
    """The sandbox has gone. The argument ends the sentence "The sandbox ..."."""

    def __init__(
        self,
        fate: str,
        *,
        may_be_killed: bool = False,
        has_expired: bool = False,
        is_forfeit: bool = False,
    ) -> None:
        super().__init__(fate)
        self.may_be_killed = may_be_killed  # Its container stopped while the engine ran on.
        self.has_expired = has_expired  # By the service's clock, with its guest still running.
        self.is_forfeit = is_forfeit  # Its guest can't be trusted, so nothing of it is kept.
        self.is_out_of_memory = False  # The host ended all of it at its memory limit.


class SandboxOutOfMemoryError(ResourceExhaustedError):
    """For the calls that were under way when the host ended all of a sandbox."""


@dataclass(frozen=True)
class StartingFiles:
    """What a sandbox starts with in place of its image's files. One of the first three is set."""

    layer: str = ""
    restore: Callable[["LiveSandbox"], Awaitable[None]] | None = None
    own_since: float | None = None  # It was paused. This is its first guest's `start_time`.
    used_bytes: int = 0
    ended_by: str = "KILLED"  # The exit reason of the commands that ran until its pause.


def not_found(sandbox_id: str, cause: str = "is unknown, expired or deleted") -> NotFoundError:
    message = f"The sandbox {sandbox_id[:64]!r} {cause}. Create a new one."
    return NotFoundError("SANDBOX_NOT_FOUND", message)


def is_paused(sandbox_id: str) -> FailedPreconditionError:
    message = f"The sandbox {sandbox_id!r} is paused. Its files are kept: call ResumeSandbox."
    return FailedPreconditionError("SANDBOX_PAUSED", message)


class LiveSandbox:
    def __init__(
        self, sandbox_id: str, driver: Driver, tasks: BackgroundTasks, runtime: str | None
    ) -> None:
        self.id = sandbox_id
        self.spawn = tasks.spawn
        self.image: ImageInfo | None = None  # None until it starts, and for an adopted one.
        self.folders: list[str] = []  # All that its commands can write to.
        self.start_time = 0.0
        self.guards_files = False  # Whether its end leaves them, as a pause does.
        # May pause it, when it has ended by itself. Otherwise it is removed.
        self.on_lost: Callable[[SandboxEndedError], Awaitable[None]] | None = None
        self.guest_version = frames.VERSION
        self.has_ended = False
        self.was_used = False  # Since its use of disk and memory was last asked for.
        self.on_end: list[Callable[[], object]] = []
        self.on_reconnect: list[Callable[[], object]] = []
        self.on_removed: list[Callable[[], object]] = []
        self.expire_time = 0.0
        self._driver = driver
        self._runtime = runtime
        self._channel = Channel(is_new=True)
        self._ttl: float | None = None  # None while it waits in a pool.
        self._busy_until = 0.0
        self._calls = 0
        self._is_out_of_memory = False
        self._supervisor: asyncio.Task[None] | None = None
        self._removal: asyncio.Task[None] | None = None

    async def start(
        self,
        image: ImageInfo,
        spec: pb.SandboxSpec,
        host_reserve_bytes: int,
        files: StartingFiles | None = None,
    ) -> None:
        self.image, files = image, files or StartingFiles()
        try:
            new_channel = partial(Channel, is_new=True)
            if files.own_since is None:
                self._channel = await self._driver.start(
                    self.id, image, spec, new_channel, files.layer
                )
            else:
                self._channel = await self._driver.resume(self.id, image, spec, new_channel)
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._await_greeting(self._channel)
            if self._channel.closed.is_set():
                lines = self._channel.stderr.decode(errors="replace").strip().splitlines()
                await self._driver.is_running(self.id)  # Raises if it is the engine that went.
                raise SandboxEndedError(
                    f"stopped as it started ({''.join(lines[-1:]) or 'silently'})"
                )
            self._supervise()
            home = await self._driver.home_in(image, spec)
            request = _prepare_request(image, spec, home, host_reserve_bytes, files)
            prepared = await self.ask(request, messages.Prepared)
            self._check_kernel(prepared)
            self.folders = request["folders"]
            self.guest_version, self.start_time = prepared["version"], prepared["start_time"]
            if files.restore:
                await files.restore(self)
        except (SandboxEndedError, TimeoutError, NotFoundError) as error:
            self.end()
            cause = error if isinstance(error, SandboxEndedError) else "did not start"
            raise FailedPreconditionError(
                "SANDBOX_FAILED",
                f"A sandbox from {image.name} {cause}. Try again, or raise its limits.",
            ) from None
        except BaseException:
            self.end()
            raise

    async def adopt(self) -> messages.Description:
        """Connects to the guest of an earlier service, which may be of an earlier release."""
        while True:
            await self._reconnect()
            if found := await self._probe({"op": "describe"}, messages.Description):
                self._check_kernel(found)
                self.guest_version = found.get("version", 0)
                self.folders, self.start_time = found.get("folders", []), found.get("start_time", 0)
                return found

    def _check_kernel(self, report: messages.Prepared | messages.Description) -> None:
        """A driver knows only a runtime's name, behind which any program may be."""
        if self._runtime and names_gvisor(self._runtime) and not report.get("is_gvisor"):
            raise wrong_runtime(self._runtime, "a kernel that is not gVisor")

    def require_version(self, version: int, feature: str) -> None:
        """An older guest would fail at the feature, or silently ignore it."""
        if self.guest_version < version:
            raise FailedPreconditionError(
                "GUEST_OUTDATED",
                f"This sandbox dates from a release without {feature}. Its files and commands "
                "are intact. For this call, copy the files to a new sandbox.",
            )

    def set_expiry(self, ttl: float, seconds_left: float) -> None:
        self._ttl, self.expire_time = ttl, time.time() + seconds_left
        self._supervise()

    def keep_alive(self, seconds: float = 0) -> None:
        """Only the service's record: the guest keeps its own, from the same requests."""
        self.expire_time = max(self.expire_time, time.time() + max(seconds, self._ttl or 0))

    def expect_busy(self, seconds: float) -> None:
        """The idle timer waits for a command that no call is attached to."""
        self._busy_until = max(self._busy_until, time.time() + seconds)

    def open(self, request: messages.Request) -> GuestStream:
        """A stream of the service's own, which doesn't count as use."""
        return self._channel.open(request)

    @contextmanager
    def call(self, request: messages.Request) -> Iterator[GuestStream]:
        stream, started = self.open(request), time.monotonic()
        came_late = self._channel.closed.is_set()
        self._calls += 1
        self.was_used = True
        self.keep_alive()
        try:
            yield stream
        except ProtocolError as violation:
            self._channel.abort(violation)
            raise not_found(self.id, "broke the protocol and was removed") from None
        except WorkcellError as error:
            if came_late and isinstance(error, SandboxOutOfMemoryError):
                raise interrupted() from None
            if request["op"] == "perform":
                metrics.note_limit_hit(self.id, error.reason)
            raise
        finally:
            stream.close()
            self._calls -= 1
            self.was_used = True
            self.keep_alive()
            if time.monotonic() - started > LONG_CALL_SECONDS:
                with suppress(WorkcellError):
                    self.open({"op": "touch"}).close()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps it from expiring while the service works on it from outside."""
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    @asynccontextmanager
    async def frozen(self, epoch: int) -> AsyncIterator[int]:
        """Gives the number of its processes. Raises at the end if they didn't stand still."""
        self.require_version(CHECKPOINTS_VERSION, "checkpoints")
        with self.call({"op": "freeze", "epoch": epoch}) as stream:
            _, count = await stream.read()
            if not count.isdigit() or len(count) > MAX_COUNT_DIGITS:
                raise ProtocolError("a count is malformed")
            yield int(count)
            with suppress(BrokenPipeError):
                await stream.write(b"")
            await stream.finish(dict)

    async def insist(self, ask_driver: Callable[[], Awaitable[Result]]) -> Result:
        """Waits out an outage of the engine, of which the sandbox's callers are told."""
        return await until_engine_answers(ask_driver, self._channel.fail)

    async def ask(self, request: messages.Request, shape: type[Reply]) -> Reply:
        with self.call(request) as stream:
            return await stream.finish(shape)

    def interrupt(self) -> None:
        """Ends the calls under way, and leaves the sandbox to the next service."""
        self._channel.fail(interrupted())

    def end(self, cause: str = "was deleted") -> asyncio.Task[None]:
        """At once for callers. The task ends when the container and unguarded files have gone."""
        if not self._removal:
            self.has_ended = True
            if self._is_out_of_memory:
                self._channel.fail(_out_of_memory())
            self._channel.fail(
                is_paused(self.id) if self.guards_files else not_found(self.id, cause)
            )
            self._channel.close()
            if self._supervisor:
                self._supervisor.cancel()
            for callback in self.on_end:
                callback()
            self._removal = self.spawn(self._remove())
        return self._removal

    async def _remove(self) -> None:
        remove = self._driver.stop if self.guards_files else self._driver.remove
        await until_engine_answers(partial(remove, self.id))
        for callback in self.on_removed:
            callback()

    def _supervise(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
        if not self.has_ended:
            self._supervisor = self.spawn(self._stay_connected())

    async def _stay_connected(self) -> None:
        try:
            while True:
                await self._ping_until_closed(self._channel)
                await self._reconnect()
        except SandboxEndedError as ended:
            stderr = self._channel.stderr.decode(errors="replace")
            log.info("sandbox_ended", sandbox_id=self.id, fate=str(ended), guest_stderr=stderr)
            if ended.may_be_killed:
                ask = partial(self._driver.ran_out_of_memory, self.id)
                self._is_out_of_memory = ended.is_out_of_memory = await self.insist(ask)
            if self.on_lost:
                await self.on_lost(ended)
            self.end(str(ended))

    async def _ping_until_closed(self, channel: Channel) -> None:
        while True:
            with suppress(TimeoutError):
                interval = min(self._ttl / 3 if self._ttl else MAX_PING_SECONDS, MAX_PING_SECONDS)
                async with asyncio.timeout(interval):
                    await channel.closed.wait()
                _check_protocol(channel)
                return
            if self._calls or self._ttl is None:
                with suppress(WorkcellError):
                    await self._probe({"op": "touch"}, dict)
            else:
                self._check_expiry()

    async def _probe(self, request: messages.Request, shape: type[Reply]) -> Reply | None:
        """None if the connection ends first."""
        channel, stream = self._channel, self.open(request)
        answer = asyncio.create_task(stream.finish(shape))
        ended = asyncio.create_task(channel.closed.wait())
        try:
            done, _ = await asyncio.wait(
                [answer, ended], timeout=ANSWER_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            answer.cancel()
            ended.cancel()
            stream.close()
        _check_protocol(channel)
        if not done:
            raise SandboxEndedError("stopped answering")
        return answer.result() if answer in done else None

    def _check_expiry(self) -> None:
        last_moment = max(self.expire_time, self._busy_until + (self._ttl or 0))
        if time.time() > last_moment + EXPIRY_GRACE_SECONDS:
            raise SandboxEndedError("has expired", has_expired=True)

    async def _reconnect(self) -> None:
        """The end of a connection doesn't say whether the guest died or the engine went away."""
        deadline, had_outage = time.monotonic() + ANSWER_SECONDS, False
        while time.monotonic() < deadline:
            try:
                if not await self._driver.is_running(self.id):
                    raise SandboxEndedError(
                        "has expired, or its container has stopped", may_be_killed=not had_outage
                    )
                await self._driver.connect(self.id, channel := Channel(is_new=False))
                with suppress(TimeoutError):
                    async with asyncio.timeout(ANSWER_SECONDS):
                        await self._await_greeting(channel)
                _check_protocol(channel)
                if not channel.closed.is_set():
                    self._channel.fail(interrupted())
                    self._channel = channel
                    for callback in self.on_reconnect:
                        callback()
                    return
            except UnavailableError as error:
                self._channel.fail(error)
                deadline, had_outage = time.monotonic() + ANSWER_SECONDS, True
            await asyncio.sleep(RECONNECT_SECONDS)
        raise SandboxEndedError("stopped answering")

    async def _await_greeting(self, channel: Channel) -> None:
        """An attachment to a container that has just stopped would wait for it to start again."""
        try:
            while not channel.greeted.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(GREETING_POLL_SECONDS):
                        await channel.greeted.wait()
                if not channel.greeted.is_set() and not await self._driver.is_running(self.id):
                    channel.close()
        except BaseException:
            channel.close()
            raise


def _out_of_memory() -> SandboxOutOfMemoryError:
    return SandboxOutOfMemoryError(
        "OUT_OF_MEMORY",
        "The sandbox ran out of memory, which ended all of its processes. Its files are kept. "
        "Try again, or ask for a larger limits.memory_bytes.",
    )


def _check_protocol(channel: Channel) -> None:
    if channel.violation:
        raise SandboxEndedError(
            f"broke the protocol ({channel.violation}) and was removed", is_forfeit=True
        )


def _prepare_request(
    image: ImageInfo, spec: pb.SandboxSpec, home: str, reserve: int, files: StartingFiles
) -> messages.Prepare:
    request: messages.Prepare = {
        "op": "prepare",
        "env": base_environment(image, spec, home),
        "folders": sorted({*writable_folders(image, spec, home), *["/"] * spec.writable_root}),
        "disk_bytes": spec.limits.disk_bytes,
        "memory_bytes": spec.limits.memory_bytes,
        "processes": spec.limits.processes,
        "host_reserve_bytes": reserve,
        "used_bytes": files.used_bytes,
    }
    if files.own_since is not None:
        request["files"], request["start_time"] = "own", files.own_since
        request["ended_by"] = files.ended_by
    elif files.layer or files.restore:
        request["files"] = "layer" if files.layer else "archive"
    return request
