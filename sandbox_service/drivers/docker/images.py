"""Builds the default image, finds others, and derives from each the one that sandboxes run."""

import asyncio
import hashlib
import io
import os
import re
import ssl
import sys
import tarfile
import tempfile
from collections import defaultdict, deque
from importlib import resources
from pathlib import Path
from typing import IO, Any

import docker
import filelock
from docker.credentials import StoreError
from docker.errors import APIError, DockerException, NotFound

from sandbox_service.drivers.base import ImageInfo
from sandbox_service.drivers.docker.engine import Engine, explain
from sandbox_service.drivers.docker.volumes import anonymous_volumes
from sandbox_service.guest import layout
from sandbox_service.settings import SandboxSettings
from workcell._server.archives import tar_of
from workcell._server.logs import log
from workcell.errors import FailedPreconditionError, InvalidArgumentError

USER_ID = 1000
DERIVED_REPOSITORY = "workcell/derived"
# Raise it when `_derive` changes, so that no older derived image is taken for a current one.
_DERIVED_VERSION = 1
_MAX_ACCOUNTS_BYTES = 1 << 20
# The name goes into the path of a URL, where `..` or `?` would reach another part of the engine.
_IMAGE_NAME = re.compile(r"(?!.*\.\.)[a-zA-Z0-9][a-zA-Z0-9_.:/@-]{0,511}")

_SOURCE_NAMES = ("Dockerfile", "install_toolchains.py")
# For a build that prints nothing, and for the wait on another process's build.
BUILD_TIMEOUT_SECONDS = 30 * 60
LOG_LINES_IN_ERROR = 4


class Images:
    def __init__(self, engine: Engine, settings: SandboxSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._default_name = settings.sandbox_image
        self._built_name = default_image_name(settings.base_image)
        self._derived: set[str] = set()
        self._building = asyncio.Lock()
        self._deriving: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def default_name(self) -> str:
        async with self._building:
            if not self._default_name:
                self._default_name = await self._engine.long_call(self._ensure_default)
        return self._default_name

    def is_default(self, name: str) -> bool:
        return name == (self._default_name or self._built_name)

    async def find(self, name: str) -> ImageInfo:
        """Pulls the image if the engine lacks it."""
        if not _IMAGE_NAME.fullmatch(name):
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
        return ImageInfo(name, found["Id"], env, list(config.get("Volumes") or []))

    async def derived(self, image: ImageInfo, user_id: int, *, verify: bool = False) -> str:
        """A new volume takes its owner from the image's folder, so the image needs them."""
        tag = hashlib.sha256(f"{_DERIVED_VERSION} {image.id} {user_id}".encode()).hexdigest()[:16]
        name = f"{DERIVED_REPOSITORY}:{tag}"
        async with self._deriving[name]:
            if verify or name not in self._derived:
                if not await self._engine.find(self._engine.api.inspect_image, name):
                    await self._engine.call(self._derive, image, user_id, tag)
                self._derived.add(name)
        return name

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

    def _derive(self, image: ImageInfo, user_id: int, tag: str) -> None:
        api, labels = self._engine.api, self._engine.labels
        volumes = api.create_host_config(mounts=anonymous_volumes(image.volumes, labels))
        container = api.create_container(
            image.id, ["sh"], labels=labels, use_config_proxy=False, host_config=volumes
        )
        try:
            with tempfile.TemporaryFile() as layer:
                with tarfile.open(fileobj=layer, mode="w") as archive:
                    _add_folders(api, container, archive, user_id)
                    _add_account(api, container, archive, user_id)
                layer.seek(0)
                api.put_archive(container, "/", layer)
            unlabelled = {"Labels": dict.fromkeys(labels, "")}
            api.commit(container, DERIVED_REPOSITORY, tag, conf=unlabelled)
        finally:
            api.remove_container(container, v=True, force=True)


def _unknown_image(name: str, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        "IMAGE_NOT_FOUND",
        f"Can't get the image {name}: {' '.join(cause.split())}. Check the name, or build or pull "
        "it on the sandbox service's Docker Engine.",
    )


def _copy_out(api: Any, container: Any, path: str, file: IO[bytes]) -> tarfile.TarFile | None:
    """The archive is only read and repacked: nothing of it is unpacked on this machine."""
    try:
        file.writelines(api.get_archive(container, path)[0])
    except NotFound:
        return None
    file.seek(0)
    return tarfile.open(fileobj=file)


def _add_folders(api: Any, container: Any, archive: tarfile.TarFile, user_id: int) -> None:
    """What the image has in its workspace becomes the sandbox user's too."""
    with tempfile.TemporaryFile() as file:
        if workspace := _copy_out(api, container, layout.WORKSPACE, file):
            for member in workspace:
                member.uid = member.gid = user_id
                member.uname, member.gname, member.pax_headers = "", "", {}
                archive.addfile(member, workspace.extractfile(member) if member.isreg() else None)
    for path in layout.WRITABLE:
        folder = tarfile.TarInfo(path[1:])
        folder.type, folder.mode = tarfile.DIRTYPE, 0o1777 if path == "/tmp" else 0o755
        folder.uid = folder.gid = user_id
        archive.addfile(folder)


def _add_account(api: Any, container: Any, archive: tarfile.TarFile, user_id: int) -> None:
    """git, ssh and many libraries fail for a user that has no name."""
    name = "sandbox" if user_id else "root"
    for path, entry in {
        "etc/passwd": f"{name}:x:{user_id}:{user_id}::{layout.HOME}:/bin/sh",
        "etc/group": f"{name}:x:{user_id}:",
    }.items():
        lines = []
        with tempfile.TemporaryFile() as file:
            old = _copy_out(api, container, f"/{path}", file)
            if old and (first := old.next()) and first.isreg() and (text := old.extractfile(first)):
                lines = text.read(_MAX_ACCOUNTS_BYTES).splitlines()
        kept = [line for line in lines if line.split(b":")[2:3] != [b"%d" % user_id]]
        content = b"\n".join([entry.encode(), *kept, b""])
        member = tarfile.TarInfo(path)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))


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
        cause = " ".join(str(error).split())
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
    log: deque[str] = deque(maxlen=LOG_LINES_IN_ERROR)
    for message in client.api.build(
        fileobj=io.BytesIO(tar_of([*_sources(), ("authorities.pem", _authorities(settings))])),
        custom_context=True,
        tag=name,
        buildargs={"BASE_IMAGE": settings.base_image, "CONDA_CHANNEL": settings.conda_channel},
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
