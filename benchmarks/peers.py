"""The other ways to run a command or an agent in a container, with our image and no network."""

import asyncio
import io
import os
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import docker
from docker.models.containers import Container

from tests.support.services import DEBIAN_IMAGE, ROOT

# Filled by `make bench`, apart from the project's own environment.
PEER_PACKAGES = ROOT / ".tools/peers"
PEER_PYTHON = ROOT / ".tools/mini-swe-agent/bin/python"


@contextmanager
def container(client: docker.DockerClient) -> Iterator[Container]:
    started = client.containers.run(DEBIAN_IMAGE, "sleep 3600", network_mode="none", detach=True)
    try:
        yield started
    finally:
        started.remove(force=True)


def exec_seconds(started: Container, *argv: str) -> float:
    before = time.perf_counter()
    if code := started.exec_run(list(argv)).exit_code:
        raise RuntimeError(f"docker exec gave {code}")
    return time.perf_counter() - before


def docker_exec(client: docker.DockerClient, script: str, duration: float) -> list[float]:
    times: list[float] = []
    with container(client) as started:
        while sum(times) < duration:
            times.append(exec_seconds(started, "bash", "-c", script))
    return times


def docker_start_and_exec(client: docker.DockerClient) -> float:
    before = time.perf_counter()
    with container(client) as started:
        exec_seconds(started, "true")
        return time.perf_counter() - before


def docker_run_rm(client: docker.DockerClient) -> None:
    client.containers.run(DEBIAN_IMAGE, ["true"], network_mode="none", remove=True)


def swe_rex_execute(client: docker.DockerClient, script: str, duration: float) -> list[float]:
    """Its server and its client are two processes on the container's loopback."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(PEER_PACKAGES, "peers")
        archive.add(Path(__file__).with_name("swe_rex_client.py"), "client.py")
    with container(client) as started:
        started.put_archive("/", packed.getvalue())
        code, output = started.exec_run(
            ["python3", "/client.py", script, str(duration)], environment={"PYTHONPATH": "/peers"}
        )
    if code:
        raise RuntimeError(output)
    return [float(each) for each in output.splitlines()[-1].split()]


async def mini_swe_agent(base_url: str, goal: str) -> None:
    with tempfile.TemporaryDirectory() as config:
        peer = await asyncio.create_subprocess_exec(
            *(PEER_PYTHON, "-P", Path(__file__).with_name("mini_swe_agent.py")),
            *(base_url, DEBIAN_IMAGE, goal),
            env=os.environ
            | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_GLOBAL_CONFIG_DIR": config},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output = (await peer.communicate())[0]
    if b"Submitted" not in output:
        raise RuntimeError(output.decode())
