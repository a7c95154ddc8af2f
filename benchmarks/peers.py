"""The other ways to run a command in a container, on the same image and with no network."""

import io
import statistics
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import docker
from docker.models.containers import Container

from tests.support.services import DEBIAN_IMAGE, ROOT

# Filled by `make bench`, apart from the project's own environment.
PEER_PACKAGES = ROOT / ".tools/peers"


@contextmanager
def container(client: docker.DockerClient) -> Iterator[Container]:
    started = client.containers.run(DEBIAN_IMAGE, "sleep 3600", network_mode="none", detach=True)
    try:
        yield started
    finally:
        started.remove(force=True)


def exec_seconds(started: Container) -> float:
    before = time.perf_counter()
    if code := started.exec_run(["true"]).exit_code:
        raise RuntimeError(f"docker exec gave {code}")
    return time.perf_counter() - before


def docker_exec(client: docker.DockerClient, runs: int) -> float:
    with container(client) as started:
        return statistics.median(exec_seconds(started) for _ in range(runs))


def docker_start_and_exec(client: docker.DockerClient) -> float:
    before = time.perf_counter()
    with container(client) as started:
        exec_seconds(started)
        return time.perf_counter() - before


def docker_run_rm(client: docker.DockerClient) -> None:
    client.containers.run(DEBIAN_IMAGE, ["true"], network_mode="none", remove=True)


def swe_rex_execute(client: docker.DockerClient, runs: int) -> float:
    """Its server and its client are two processes on the container's loopback."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(PEER_PACKAGES, "peers")
        archive.add(Path(__file__).with_name("swe_rex_client.py"), "client.py")
    with container(client) as started:
        started.put_archive("/", packed.getvalue())
        code, output = started.exec_run(
            ["python3", "/client.py", str(runs)], environment={"PYTHONPATH": "/peers"}
        )
    if code:
        raise RuntimeError(output)
    return float(output.split()[-1])
