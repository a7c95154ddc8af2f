"""What the service asks of whatever runs its containers. tests/driver_contract checks it."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Protocol, TypeVar

from sandbox_service.guest import layout
from sandbox_service.settings import MIB
from sandbox_service.transport.channel import Receiver
from workcell._server.workdir import workdir_of
from workcell.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError
from workcell.sandbox import v1 as pb

# The parts of a spec that are up to a driver. The guest and the egress gate see to the others.
FEATURES = frozenset(
    {"memory_bytes", "cpus", "processes", "run_as_root", "writable_root", "packages", "toolchains"}
)
# A name may go into the path of a URL, where `..` or `?` would reach another part of the engine.
IMAGE_NAME = re.compile(r"(?!.*\.\.)[a-zA-Z0-9][a-zA-Z0-9_.:/@-]{0,511}")

RETRY_SECONDS = 1
# How long a caller waits for a container to go.
ENGINE_WAIT_SECONDS = 30

R = TypeVar("R", bound=Receiver)
Result = TypeVar("Result")


@dataclass(frozen=True)
class ImageInfo:
    name: str
    id: str  # Changes with the content.
    env: dict[str, str]
    volumes: list[str]
    user: str = ""  # As a Dockerfile's USER has it.
    workdir: str = ""  # Its WORKDIR.


@dataclass(frozen=True)
class Capabilities:
    """Which of the FEATURES a driver enforces, and the size of its machine."""

    enforced: Set[str]
    cpus: float
    memory_bytes: int
    cure: str = ""  # For a spec that asks for another feature.

    def check(self, spec: pb.SandboxSpec) -> None:
        asked = {field.name for field, _ in (*spec.ListFields(), *spec.limits.ListFields())}
        if lacking := asked & (FEATURES - self.enforced):
            message = f"This service's driver has no {', '.join(sorted(lacking))}. {self.cure}"
            raise InvalidArgumentError("SANDBOX_REFUSED", message.strip())
        if spec.limits.cpus > self.cpus:
            message = f"limits.cpus is above the {self.cpus:g} CPUs of the host. Ask for fewer."
            raise InvalidArgumentError("SANDBOX_REFUSED", message)


class NoRoomError(Exception):
    """A copy would pass its size limit, or take the disk below the host's reserve."""

    def __init__(self, *, is_disk_low: bool) -> None:
        super().__init__()
        self.is_disk_low = is_disk_low


class Driver(Protocol):
    """Owns one instance's containers. A call raises UnavailableError while the engine is away."""

    capabilities: Capabilities

    async def open(self) -> None:
        """Starts to clear up what earlier services left, apart from sandboxes and layers."""

    async def close(self, keep: Set[str]) -> None:
        """Removes all of the instance's containers and sandboxes' files, but for these."""

    async def default_image(self) -> str:
        """Its name. The image may have to be built first."""

    def is_default_image(self, name: str) -> bool: ...

    async def resolve_image(self, name: str) -> ImageInfo:
        """Pulls it if need be, or raises IMAGE_NOT_FOUND."""

    async def has_image(self, image: ImageInfo) -> bool:
        """Whether a sandbox can still start from this very content."""

    async def installer_image(self) -> ImageInfo:
        """The project's own image, also where another is the default. It may have to be built."""

    async def home_in(self, image: ImageInfo, spec: pb.SandboxSpec) -> str:
        """The writable home of such a sandbox's user. For a sandbox that has been started."""

    async def save_image(
        self, sandbox_id: str, key: str, owner: str, base: ImageInfo, folder: str | None
    ) -> None:
        """Saves `base` with the sandbox's `folder` added, whole or not at all.

        With no folder, the sandbox must run `base`, and the changes to its root are added.
        """

    async def find_saved_image(self, key: str) -> str | None:
        """Its id, with which its base's ImageInfo describes it. Long unused, it may be removed."""

    async def list_saved_images(self, owner: str) -> list[str]:
        """Their keys, oldest first."""

    async def remove_saved_image(self, key: str) -> None:
        """With those that were saved on top of it. One that a sandbox uses stays."""

    async def start(
        self,
        sandbox_id: str,
        image: ImageInfo,
        spec: pb.SandboxSpec,
        new_receiver: Callable[[], R],
        layer: str = "",
    ) -> R:
        """Runs the guest with no network, connected from its first byte. Checks the spec first.

        With a layer, it starts with those files, or FILES_LOST is raised. A sandbox's files stay
        until `remove`, whatever happens to its guest or the engine. Those of one that runs on
        another machine may be lost with that machine, and it is then no longer stored.
        """

    async def stop(self, sandbox_id: str) -> None:
        """Kills every process, and keeps the files. Stopping it again is no error."""

    async def resume(
        self, sandbox_id: str, image: ImageInfo, spec: pb.SandboxSpec, new_receiver: Callable[[], R]
    ) -> R:
        """As `start`, for a stopped one. It may raise FILES_LOST, and never harms the files."""

    async def can_save_layer(self, spec: pb.SandboxSpec) -> bool:
        """If not, a checkpoint is copied through the guest, and no layer is ever asked for."""

    async def save_layer(self, sandbox_id: str, layer: str, most_bytes: int) -> int:
        """Copies a frozen or stopped sandbox's files durably, and gives their size.

        It may raise NoRoomError. After any failure, the layer has to be removed.
        """

    async def remove_layer(self, layer: str) -> bool:
        """False if it has to stay for now, as it does while a sandbox has files that lie on it."""

    async def connect(self, sandbox_id: str, receiver: Receiver) -> None:
        """The guest outlives each connection, and one to a sandbox that has gone just ends."""

    async def list_running(self) -> list[str]: ...

    async def list_stored(self) -> list[str]:
        """The sandboxes that have files, whether or not they run."""

    async def is_running(self, sandbox_id: str) -> bool: ...

    async def was_killed(self, sandbox_id: str) -> bool:
        """Whether somebody had the engine end it. False in doubt, and if the engine chose to."""

    async def ran_out_of_memory(self, sandbox_id: str) -> bool:
        """Whether the host ended all of it at its memory limit. Asked before `stop`."""
        return False

    async def host_networks(self) -> list[IPv4Network | IPv6Network]:
        """The addresses of the machine that runs the containers, which the gate must refuse."""

    async def measure_disk(self, sandbox_id: str) -> int | None:
        """The bytes that it stores, also where its own user can't look. None if that fails."""

    async def measure_stopped(self, sandbox_id: str) -> int | None:
        """The same for a stopped one, but 0 if that fails.

        None if it has no files, or its guest has given them up with the EXPIRED_MARK.
        """

    async def remove(self, sandbox_id: str) -> None:
        """Kills every process, and deletes its files. Removing it again is no error."""


def writable_folders(image: ImageInfo, spec: pb.SandboxSpec, home: str) -> set[str]:
    """Those that are stored apart from the root file system."""
    homes = [] if spec.writable_root else [home]
    return {workdir_of(spec), *layout.WRITABLE, *homes, *image.volumes}


def shared_memory_bytes(memory_bytes: int) -> int:
    """/dev/shm counts as memory, and no kill frees it, so it must leave the guest room."""
    return max(memory_bytes // 8, memory_bytes // 2 - 128 * MIB)


def engine_down() -> UnavailableError:
    message = "The container engine is not answering. Try again."
    return UnavailableError("ENGINE_UNAVAILABLE", message)


def files_lost(subject: str) -> FailedPreconditionError:
    message = (
        f"{subject} has lost its files, which were removed behind the service. Make a new one."
    )
    return FailedPreconditionError("FILES_LOST", message)


def checkpoint_failed(cause: str) -> FailedPreconditionError:
    message = f"The sandbox's files can't be copied: {cause}."
    return FailedPreconditionError("CHECKPOINT_FAILED", message)


async def until_engine_answers(
    attempt: Callable[[], Awaitable[Result]],
    on_outage: Callable[[UnavailableError], object] | None = None,
) -> Result:
    """For work in the background, which lasts until the service stops."""
    while True:
        try:
            return await attempt()
        except UnavailableError as error:
            if on_outage:
                on_outage(error)
            await asyncio.sleep(RETRY_SECONDS)


async def await_engine(work: asyncio.Task[None]) -> None:
    """Waits a while for such work, which goes on if the wait fails."""
    done, _ = await asyncio.wait([work], timeout=ENGINE_WAIT_SECONDS)
    if not done:
        raise engine_down()
