"""Builds the default image, finds others, and derives from each the one that sandboxes run."""

import asyncio
import hashlib
import io
import os
import posixpath
import ssl
import sys
import tempfile
from collections import deque
from contextlib import suppress
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import docker
import filelock
from docker.credentials import StoreError
from docker.errors import APIError, DockerException

from sandbox_service.drivers.base import IMAGE_NAME, ImageInfo
from sandbox_service.drivers.docker import deriving
from sandbox_service.drivers.docker.engine import Engine, explain
from sandbox_service.settings import SandboxSettings
from workcell._server.archives import tar_of
from workcell._server.logs import log
from workcell._server.masking import Masker
from workcell._server.workdir import DEFAULT_WORKDIR, workdir_of
from workcell.errors import FailedPreconditionError, InvalidArgumentError
from workcell.sandbox import v1 as pb

DERIVED_REPOSITORY = "workcell/derived"

_SOURCE_NAMES = ("Dockerfile", "install_toolchains.py")
# For a build that prints nothing, and for the wait on another process's build.
BUILD_TIMEOUT_SECONDS = 30 * 60
LOG_LINES_IN_ERROR = 4
# Any caller can ask for another `workdir`, and each takes an image with a copy of that folder.
MAX_WORKDIR_IMAGES = 16
MAX_REMEMBERED_IMAGES = 1000


class DerivedImage(NamedTuple):
    name: str
    user: str
    home: str


class Images:
    def __init__(self, engine: Engine, settings: SandboxSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._default_name = settings.sandbox_image
        self._built_name = default_image_name(settings.base_image)
        self._derived: dict[str, DerivedImage] = {}  # The least recently used first.
        self._building = asyncio.Lock()
        self._building_own = asyncio.Lock()
        self._deriving: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def default_name(self) -> str:
        async with self._building:
            if not self._default_name:
                self._default_name = await self._engine.long_call(self._ensure_default)
        return self._default_name

    async def own(self) -> ImageInfo:
        async with self._building_own:
            return await self.find(await self._engine.long_call(self._ensure_default))

    def is_default(self, name: str) -> bool:
        return name == (self._default_name or self._built_name)

    async def find(self, name: str) -> ImageInfo:
        """Pulls the image if the engine lacks it."""
        if not IMAGE_NAME.fullmatch(name):
            raise _unknown_image(repr(name[:100]), "that is not an image's name")
        inspect = self._engine.api.inspect_image
        try:
            if not (found := await self._engine.find(inspect, name)):
                await self._fetch(name)
                found = await self._engine.call(inspect, name)
        except APIError as error:
            raise _unknown_image(name, explain(error)) from None
        except DockerException as error:
            raise _unknown_image(name, str(error)) from None
        config = found.get("Config") or {}
        env = dict(entry.partition("=")[::2] for entry in config.get("Env") or [])
        volumes = sorted({posixpath.normpath(each) for each in config.get("Volumes") or []})
        user, workdir = config.get("User") or "", (config.get("WorkingDir") or "").removesuffix("/")
        return ImageInfo(name, found["Id"], env, volumes, user, workdir)

    async def derived(
        self, image: ImageInfo, spec: pb.SandboxSpec, *, verify: bool = False
    ) -> DerivedImage:
        variant = deriving.Variant(spec.run_as_root, spec.writable_root, workdir_of(spec))
        tag = hashlib.sha256(repr((deriving.VERSION, image.id, image.volumes, *variant)).encode())
        name = f"{DERIVED_REPOSITORY}:{tag.hexdigest()[:16]}"
        engine = self._engine
        async with self._deriving.setdefault(name, asyncio.Lock()):
            derived = None if verify else self._derived.get(name)
            if not derived:
                if not (found := await engine.find(engine.api.inspect_image, name)):
                    derive = partial(self._derive, image, variant, name, [*self._derived])
                    found = await engine.slow_call(derive)
                labels = found["Config"]["Labels"]
                user, home = labels[deriving.USER_LABEL], labels[deriving.HOME_LABEL]
                derived = DerivedImage(name, user, home)
            self._derived.pop(name, None)
            self._derived[name] = derived
            if len(self._derived) > MAX_REMEMBERED_IMAGES:
                del self._derived[next(iter(self._derived))]
        return derived

    def _derive(
        self, image: ImageInfo, variant: deriving.Variant, name: str, used: list[str]
    ) -> Any:
        if variant.workdir != DEFAULT_WORKDIR:
            self._remove_old_workdirs(used)
        deriving.derive(self._engine, image, variant, name, self._settings.data_dir)
        return self._engine.api.inspect_image(name)

    def _remove_old_workdirs(self, used: list[str]) -> None:
        """One that a sandbox runs stays, and any other is made again when a start misses it."""
        api, rank = self._engine.api, {name: number for number, name in enumerate(used)}
        found = self._engine.list_images(filters={"label": f"{deriving.OWN_WORKDIR_LABEL}=True"})
        names = [_name_of(each) for each in sorted(found, key=lambda each: each["Created"])]
        names.sort(key=lambda name: rank.get(name, -1))
        for name in names[: 1 - MAX_WORKDIR_IMAGES]:
            with suppress(APIError):
                api.remove_image(name, noprune=True)

    def _ensure_default(self) -> str:
        self._engine.read_credentials()
        return ensure_default_image(self._engine.client, self._settings)

    async def _fetch(self, name: str) -> None:
        if name == self._default_name and not self._settings.sandbox_image:  # It was pruned.
            self._default_name = None
            await self.default_name()
            return
        log.info("pulling_image", image=name)

        def pull() -> None:
            self._engine.read_credentials()
            for progress in self._engine.api.pull(name, stream=True, decode=True):
                if "error" in progress:
                    raise DockerException(progress["error"])

        await self._engine.long_call(pull)


def _name_of(listed: dict[str, Any]) -> str:
    """Its id if it has lost its tag to a copy that was made at the same time."""
    tags = (tag for tag in listed["RepoTags"] if tag.startswith(f"{DERIVED_REPOSITORY}:"))
    return str(next(tags, listed["Id"]))


def _unknown_image(name: str, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        "IMAGE_NOT_FOUND",
        f"Can't get the image {name}: {' '.join(cause.split())}. Check the name, or build or pull "
        "it on the sandbox service's Docker Engine.",
    )


def default_image_name(base_image: str) -> str:
    digest = hashlib.sha256(tar_of(_sources()) + base_image.encode()).hexdigest()
    return f"workcell/sandbox:{digest[:16]}"


def ensure_default_image(client: docker.DockerClient, settings: SandboxSettings) -> str:
    """Returns the image's name. Blocks, for minutes if it has to be built."""
    name = default_image_name(base_image := settings.base_image)
    if client.api.images(name):
        return name
    print(
        f"Building the sandbox image from {base_image}. This takes a few minutes, once.",
        file=sys.stderr,
        flush=True,
    )
    # A second build would take the tag from under the containers of the first.
    lock = Path(tempfile.gettempdir(), f"workcell-image-{os.getuid()}.lock")
    try:
        with filelock.FileLock(lock, timeout=BUILD_TIMEOUT_SECONDS):
            if not client.api.images(name):
                _build(client, name, settings)
    except StoreError as error:
        raise FailedPreconditionError(
            "IMAGE_BUILD_FAILED",
            f"Can't build the sandbox image, because Docker's credential helper failed: {error} "
            "Repair it, or remove `credsStore` from Docker's config.json.",
        ) from None
    except (DockerException, OSError) as error:
        cause = " ".join(Masker(settings.load_proxies().secrets).text(str(error)).split())
        raise FailedPreconditionError(
            "IMAGE_BUILD_FAILED",
            f"Can't build the sandbox image from {base_image}: {cause}. Check that Docker can "
            "reach Debian's packages, PyPI and conda-forge, and name a private authority in "
            "WORKCELL_SANDBOX_CA. Or set WORKCELL_BASE_IMAGE or WORKCELL_SANDBOX_IMAGE to an image "
            "that Docker has.",
        ) from None
    return name


def _sources() -> list[tuple[str, bytes]]:
    folder = resources.files("sandbox_service") / "image"
    return [(name, (folder / name).read_bytes()) for name in _SOURCE_NAMES]


def _authorities(settings: SandboxSettings) -> bytes:
    """A build's downloads trust what this machine does, and the operator's authorities."""
    files = filter(None, [ssl.get_default_verify_paths().cafile, settings.sandbox_ca])
    return b"".join(Path(file).read_bytes() + b"\n" for file in files)


def _build(client: docker.DockerClient, name: str, settings: SandboxSettings) -> None:
    has_bridge = any(network["Name"] == "bridge" for network in client.api.networks())
    arguments = {"BASE_IMAGE": settings.base_image, "CONDA_CHANNEL": settings.conda_channel}
    arguments |= settings.load_proxies().for_container()  # Docker keeps these out of the image.
    log: deque[str] = deque(maxlen=LOG_LINES_IN_ERROR)
    for message in client.api.build(
        fileobj=io.BytesIO(tar_of([*_sources(), ("authorities.pem", _authorities(settings))])),
        custom_context=True,
        tag=name,
        buildargs=arguments,
        network_mode=None if has_bridge else "host",
        rm=True,
        forcerm=True,
        decode=True,
        timeout=BUILD_TIMEOUT_SECONDS,
    ):
        if "error" in message:
            # After a failed command, its last lines say more than Docker's copy of the command.
            failed_command = "code" in message.get("errorDetail", {})
            raise DockerException(" ".join(log) if failed_command else message["error"])
        lines = message.get("stream", "").replace("\x1b[91m", "").replace("\x1b[0m", "").split("\n")
        log.extend(line for line in lines if line.strip() and "intermediate container" not in line)
