"""The Docker Engine, reached as the Docker CLI would reach it."""

import asyncio
import os
import shutil
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from datetime import datetime
from functools import partial
from typing import Any, ParamSpec, TypeVar

import docker
from docker import auth
from docker.errors import APIError, DockerException, NotFound
from docker.types import DriverConfig

from sandbox_service.drivers.base import engine_down
from sandbox_service.drivers.docker import podman
from sandbox_service.instance import Instance
from workcell._server.logs import log
from workcell.errors import ConfigurationError

INSTANCE_LABEL, LOCK_LABEL = "workcell.instance", "workcell.ephemeral-lock"
DATA_DIR_LABEL = "workcell.data-dir"  # For people who ask the engine what is whose.
# What has one of the first two is removed only when the service asks for that.
SANDBOX_LABEL, LAYER_LABEL, FOLDER_LABEL = "workcell.sandbox", "workcell.layer", "workcell.folder"
# `docker volume prune` skips every volume that has an option, and this one asks for nothing.
NEVER_PRUNED = DriverConfig("local", {"size": "0"})
CALL_TIMEOUT_SECONDS = 120
# For copying and committing gigabytes, during which the engine says nothing.
SLOW_CALL_TIMEOUT_SECONDS = 30 * 60
# docker-py blocks. More threads than this only queue inside the engine.
MAX_CALLS = 16
MAX_SLOW_CALLS = 4
# The cgroup controllers that a sandbox's limits need, and what `docker info` calls each.
_CONTROLLERS = {"memory": "MemoryLimit", "pids": "PidsLimit", "cpu": "CpuCfsQuota"}

P = ParamSpec("P")
Result = TypeVar("Result")


class _Credentials(auth.AuthConfig):
    """Docker's config.json, less the helpers that are not installed, as after Docker Desktop.

    With one of them, docker-py can neither pull nor build, even a public image.
    """

    def __init__(self) -> None:
        given: dict[str, Any] = dict(auth.load_config())
        helpers = given.get("credHelpers", {})
        named = filter(None, {given.get("credsStore"), *helpers.values()})
        missing = {name for name in named if not shutil.which(f"docker-credential-{name}")}
        for name in missing:
            log.warning("credential_helper_not_installed", helper=f"docker-credential-{name}")
        if given.get("credsStore") in missing:
            del given["credsStore"]
        given["credHelpers"] = {host: name for host, name in helpers.items() if name not in missing}
        super().__init__(given)

    @property
    def is_empty(self) -> bool:
        return False  # Else docker-py reads the file again.


def _connect() -> tuple[docker.DockerClient, dict[str, Any]]:
    if os.environ.get("DOCKER_HOST", "").startswith("ssh:"):
        raise ConfigurationError(
            "DOCKER_HOST can't be an ssh:// address. Forward the engine's socket with "
            "`ssh -L`, and name the local end."
        )
    try:
        client = docker.from_env(timeout=CALL_TIMEOUT_SECONDS, max_pool_size=MAX_CALLS)
        # Else a proxy in the environment is used for the engine, and looked up on every call.
        client.api.trust_env = False
        info = client.info()
        controllers = _controllers(client.api, info)
    except (DockerException, OSError, ImportError) as error:
        where = os.environ.get("DOCKER_HOST") or "the current Docker context"
        if "Permission denied" in str(error):
            raise ConfigurationError(
                f"This user may not use the Docker Engine at {where}. Add it to the `docker` group."
            ) from None
        raise ConfigurationError(
            f"No Docker Engine answers at {where}. Start Docker, or set DOCKER_HOST."
        ) from None
    if missing := [name for name in _CONTROLLERS if name not in controllers]:
        raise ConfigurationError(
            f"This engine can't enforce limits on {', '.join(missing)}. Use one that runs Linux "
            "containers with the memory, pids and cpu cgroup controllers. A rootless engine needs "
            "cgroup v2, and systemd to delegate all three."
        )
    return client, info


def _controllers(api: Any, info: dict[str, Any]) -> list[str]:
    """Without systemd, a rootless engine accepts limits and ignores them."""
    is_rootless = "name=rootless" in (info.get("SecurityOptions") or [])
    if is_rootless and (info.get("CgroupVersion"), info["CgroupDriver"]) != ("2", "systemd"):
        return []
    if podman.is_podman(info):
        return podman.controllers(api)
    return [name for name, feature in _CONTROLLERS.items() if info.get(feature)]


def labels_of(instance: Instance) -> dict[str, str]:
    return {
        INSTANCE_LABEL: instance.id,
        LOCK_LABEL: instance.lock_name,
        DATA_DIR_LABEL: str(instance.data_dir),
    }


def explain(error: APIError) -> str:
    return " ".join(str(error.explanation or error).split()).rstrip(".")


class Engine:
    """Calls raise APIError if the engine refuses, and UnavailableError if it doesn't answer."""

    def __init__(self, instance: Instance) -> None:
        self.client, self.info = _connect()
        self.api: Any = self.client.api
        self.is_podman = podman.is_podman(self.info)
        slow = docker.from_env(version=self.api.api_version, timeout=SLOW_CALL_TIMEOUT_SECONDS)
        self.slow_api: Any = slow.api
        self.slow_api.trust_env = False
        self.labels = labels_of(instance)
        self._threads = ThreadPoolExecutor(MAX_CALLS, "docker")
        self._slow_threads = ThreadPoolExecutor(MAX_SLOW_CALLS, "docker-slow")

    async def call(self, function: Callable[P, Result], *args: P.args, **kw: P.kwargs) -> Result:
        return await _outcome(self._threads.submit(function, *args, **kw))

    async def slow_call(self, function: Callable[[], Result]) -> Result:
        """For copies that any caller can cause, and that must not take every thread."""
        return await _outcome(self._slow_threads.submit(function))

    async def long_call(self, function: Callable[[], Result]) -> Result:
        """For a build or a pull, which must hold up neither other calls nor the service's exit."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return await _outcome(future)

    async def find(self, inspect: Callable[[str], Any], name: str) -> Any:
        """None if the engine has no such thing."""
        with suppress(NotFound):
            return await self.call(inspect, name)

    def create_container(self, image: str, *, host_config: Any, **options: Any) -> Any:
        """It blocks."""
        if self.is_podman:
            host_config = podman.adapt_mounts(self.api, host_config)
        return self.api.create_container(
            image, host_config=host_config, use_config_proxy=False, **options
        )

    def list_images(self, repository: str | None = None, **options: Any) -> list[dict[str, Any]]:
        """It blocks. Tags and parents are as Docker gives them, where Podman's differ."""
        found: list[dict[str, Any]] = self.api.images(repository, **options)
        for image in found:
            image["RepoTags"] = [tag.removeprefix("docker.io/") for tag in image["RepoTags"] or []]
            image["ParentId"] = "sha256:" + image["ParentId"].removeprefix("sha256:")
        return found

    @asynccontextmanager
    async def helper(self, image: str, host: Any, **options: Any) -> AsyncIterator[Any]:
        """A container for a job of the service's own, not yet started, and removed afterwards."""
        host = {"network_mode": "none", "log_config": {"type": "json-file"}} | host
        options |= {"labels": self.labels, "host_config": self.api.create_host_config(**host)}
        made = await self.call(self.create_container, image, **options)
        try:
            yield made
        finally:
            await self.call(self.api.remove_container, made, v=True, force=True)

    async def run(self, container: Any, seconds: float) -> int:
        """Gives its exit code."""
        await self.call(self.api.start, container)
        return int((await self.long_call(partial(self.api.wait, container, seconds)))["StatusCode"])

    async def output_of(self, image: str, seconds: float, rights: Any, **options: Any) -> str:
        """Runs a helper that has no rights but these."""
        locked = {"read_only": True, "cap_drop": ["ALL"], "security_opt": ["no-new-privileges"]}
        async with self.helper(image, locked | rights, **options) as helper:
            await self.run(helper, seconds)
            output: bytes = await self.call(self.api.logs, helper, stderr=False)
        return output.decode(errors="replace")

    def recent_events(self, container: str, actions: list[str]) -> list[dict[str, Any]]:
        """Those that the engine remembers since its own start, oldest first. It blocks.

        It takes a new connection, which an engine that is shutting down no longer accepts.
        """
        filters = {"type": "container", "container": container, "event": actions}
        if self.is_podman:
            return podman.past_events(self.api, filters)
        options = {"version": self.api.api_version, "timeout": CALL_TIMEOUT_SECONDS}
        with closing(docker.from_env(**options)) as client:
            api: Any = client.api
            api.trust_env = False
            now = datetime.fromisoformat(api.info()["SystemTime"]).timestamp()
            events = api.events(since=1, until=f"{now:.9f}", filters=filters, decode=True)
            with closing(events):
                return list(events)

    def read_credentials(self) -> None:
        """Comes before each pull or build, so that a `docker login` needs no restart. It blocks."""
        self.api._auth_configs = _Credentials()

    async def finish_calls(self) -> None:
        """A cancelled call still runs to its end, and may make a container."""
        threads, self._threads = self._threads, ThreadPoolExecutor(MAX_CALLS, "docker")
        slow, self._slow_threads = self._slow_threads, ThreadPoolExecutor(MAX_SLOW_CALLS)
        for each in (threads, slow):
            await asyncio.to_thread(each.shutdown)


async def _outcome(future: Future[Result]) -> Result:
    try:
        return await asyncio.wrap_future(future)
    except APIError as error:
        if error.status_code in (502, 503, 504):  # From a proxy, such as Docker Desktop's.
            raise engine_down() from None
        if error.is_server_error() and podman.means_not_found(error):
            raise NotFound(str(error), error.response, error.explanation) from None
        raise
    except OSError:
        raise engine_down() from None
