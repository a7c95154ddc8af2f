"""What the service asks of whatever runs its containers. tests/driver_contract checks it."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Protocol, TypeVar

from sandbox_service.guest import layout
from sandbox_service.transport.channel import Receiver
from workcell._server.workdir import workdir_of
from workcell.errors import InvalidArgumentError, UnavailableError
from workcell.sandbox import v1 as pb

# The parts of a spec that are up to a driver. The guest and the egress gate see to the others.
FEATURES = frozenset({"memory_bytes", "cpus", "processes", "run_as_root", "writable_root"})

R = TypeVar("R", bound=Receiver)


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

    def check(self, spec: pb.SandboxSpec) -> None:
        asked = {field.name for field, _ in (*spec.ListFields(), *spec.limits.ListFields())}
        if lacking := asked & (FEATURES - self.enforced):
            message = f"This service's driver can't enforce {', '.join(sorted(lacking))}."
            raise InvalidArgumentError("SANDBOX_REFUSED", message)
        if spec.limits.cpus > self.cpus:
            message = f"limits.cpus is above the {self.cpus:g} CPUs of the host. Ask for fewer."
            raise InvalidArgumentError("SANDBOX_REFUSED", message)


class Driver(Protocol):
    """Owns one instance's containers. A call raises UnavailableError while the engine is away."""

    capabilities: Capabilities

    async def open(self) -> None:
        """Starts to clear up what earlier services left, apart from their running sandboxes."""

    async def close(self, keep: Set[str]) -> None:
        """Removes all of the instance's containers and files, but for these sandboxes."""

    async def default_image(self) -> str:
        """Its name. The image may have to be built first."""

    def is_default_image(self, name: str) -> bool: ...

    async def resolve_image(self, name: str) -> ImageInfo:
        """Pulls it if need be, or raises IMAGE_NOT_FOUND."""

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
        self, sandbox_id: str, image: ImageInfo, spec: pb.SandboxSpec, new_receiver: Callable[[], R]
    ) -> R:
        """Runs the guest with no network, connected from its first byte. Checks the spec first."""

    async def connect(self, sandbox_id: str, receiver: Receiver) -> None:
        """The guest outlives each connection, and one to a sandbox that has gone just ends."""

    async def list_running(self) -> list[str]: ...

    async def is_running(self, sandbox_id: str) -> bool: ...

    async def host_networks(self) -> list[IPv4Network | IPv6Network]:
        """The addresses of the machine that runs the containers, which the gate must refuse."""

    async def measure_disk(self, sandbox_id: str) -> int | None:
        """The bytes that it stores, also where its own user can't look. None if that fails."""

    async def remove(self, sandbox_id: str) -> None:
        """Kills every process, and deletes its files. Removing it again is no error."""


def writable_folders(image: ImageInfo, spec: pb.SandboxSpec, home: str) -> set[str]:
    """Those that are stored apart from the root file system."""
    homes = [] if spec.writable_root else [home]
    return {workdir_of(spec), *layout.WRITABLE, *homes, *image.volumes}


def engine_down() -> UnavailableError:
    message = "The container engine is not answering. Try again."
    return UnavailableError("ENGINE_UNAVAILABLE", message)
