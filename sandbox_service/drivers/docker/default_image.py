"""The project's own sandbox image, built on first use."""

import hashlib
import io
import os
import sys
import tempfile
from collections import deque
from importlib import resources
from pathlib import Path

import docker
import filelock
from docker.credentials import StoreError
from docker.errors import DockerException

from workcell.errors import FailedPreconditionError

# For a build that prints nothing, and for the wait on another process's build.
BUILD_TIMEOUT_SECONDS = 30 * 60
LOG_LINES_IN_ERROR = 4


def default_image_name(base_image: str) -> str:
    digest = hashlib.sha256(_dockerfile() + base_image.encode()).hexdigest()
    return f"workcell/sandbox:{digest[:16]}"


def ensure_default_image(client: docker.DockerClient, base_image: str) -> str:
    """Returns the image's name. Blocks, for minutes if it has to be built."""
    name = default_image_name(base_image)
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
                _build(client, name, base_image)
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
            f"Can't build the sandbox image from {base_image}: {cause}. Check Docker's network "
            "access, or set WORKCELL_BASE_IMAGE or WORKCELL_SANDBOX_IMAGE to an image that it has.",
        ) from None
    return name


def _dockerfile() -> bytes:
    return resources.files("sandbox_service").joinpath("image/Dockerfile").read_bytes()


def _build(client: docker.DockerClient, name: str, base_image: str) -> None:
    has_bridge = any(network["Name"] == "bridge" for network in client.api.networks())
    log: deque[str] = deque(maxlen=LOG_LINES_IN_ERROR)
    for message in client.api.build(
        fileobj=io.BytesIO(_dockerfile()),
        tag=name,
        buildargs={"BASE_IMAGE": base_image},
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
