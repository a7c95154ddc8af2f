"""The Docker Engine, reached as the Docker CLI would reach it."""

import asyncio
import os
import shutil
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar
from urllib.parse import urlsplit

import docker
import structlog
from docker import auth
from docker.errors import APIError, DockerException

from workcell.errors import ConfigurationError, UnavailableError

CALL_TIMEOUT_SECONDS = 120
# docker-py blocks. More threads than this only queue inside the engine.
MAX_CALLS = 16
# What `docker info` calls the kernel features that a sandbox's limits need.
_NEEDED_FEATURES = ("MemoryLimit", "PidsLimit", "CpuCfsQuota")

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

log = structlog.get_logger()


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


def connect() -> "Engine":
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
    except (DockerException, OSError, ImportError) as error:
        where = os.environ.get("DOCKER_HOST") or "the current Docker context"
        if "Permission denied" in str(error):
            raise ConfigurationError(
                f"This user may not use the Docker Engine at {where}. Add it to the `docker` group."
            ) from None
        raise ConfigurationError(
            f"No Docker Engine answers at {where}. Start Docker, or set DOCKER_HOST."
        ) from None
    if missing := [feature for feature in _NEEDED_FEATURES if not info.get(feature)]:
        raise ConfigurationError(
            f"This Docker Engine can't enforce {', '.join(missing)}. Use one that runs Linux "
            "containers with the memory, pids and cpu cgroup controllers. Rootless Docker needs "
            "cgroup v2, and systemd to delegate all three."
        )
    return Engine(client, info)


def explain(error: APIError) -> str:
    return " ".join(str(error.explanation or error).split()).rstrip(".")


def engine_away() -> UnavailableError:
    return UnavailableError("ENGINE_UNAVAILABLE", "The Docker Engine is not answering. Try again.")


class Engine:
    """Calls raise APIError if the engine refuses, and UnavailableError if it doesn't answer."""

    def __init__(self, client: docker.DockerClient, info: dict[str, Any]) -> None:
        self.client = client
        self.api: Any = client.api
        self.info = info
        self._threads = ThreadPoolExecutor(MAX_CALLS, "docker")

    async def call(
        self,
        function: Callable[Parameters, Result],
        *arguments: Parameters.args,
        **options: Parameters.kwargs,
    ) -> Result:
        return await _outcome(self._threads.submit(function, *arguments, **options))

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

    async def output_of(self, image: str, seconds: float, confinement: Any, **options: Any) -> str:
        """Runs a helper that has no rights but those in `confinement`, and removes it."""
        api, call = self.api, self.call
        locked = {
            "network_mode": "none",
            "read_only": True,
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "log_config": {"type": "json-file"},
        }
        config = api.create_host_config(**locked | confinement)
        helper = await call(
            api.create_container, image, use_config_proxy=False, host_config=config, **options
        )
        try:
            await call(api.start, helper)
            await self.long_call(partial(api.wait, helper, seconds))
            return str((await call(api.logs, helper, stderr=False)).decode(errors="replace"))
        finally:
            await call(api.remove_container, helper, v=True, force=True)

    def read_credentials(self) -> None:
        """Comes before each pull or build, so that a `docker login` needs no restart. It blocks."""
        self.api._auth_configs = _Credentials()

    async def finish_calls(self) -> None:
        """A cancelled call still runs to its end, and may make a container."""
        threads, self._threads = self._threads, ThreadPoolExecutor(MAX_CALLS, "docker")
        await asyncio.to_thread(threads.shutdown)

    async def attach(self, container: str, protocol: asyncio.Protocol) -> None:
        """Connects the protocol to the container's standard streams, after an HTTP reply.

        docker-py's own attach blocks, and can swallow the bytes that come with that reply.
        """
        loop, url = asyncio.get_running_loop(), urlsplit(self.api.base_url)
        connect: Any
        if url.scheme == "http+docker":
            path = self.api.get_adapter(self.api.base_url).socket_path
            connect = partial(loop.create_unix_connection, path=path)
        else:
            tls = self._tls_context() if url.scheme == "https" else None
            connect = partial(loop.create_connection, host=url.hostname, port=url.port, ssl=tls)
        try:
            transport, _ = await asyncio.wait_for(connect(lambda: protocol), CALL_TIMEOUT_SECONDS)
        except OSError:
            raise engine_away() from None
        transport.write(
            f"POST {url.path}/v{self.api.api_version}/containers/{container}/attach"
            f"?stream=1&stdin=1&stdout=1&stderr=1 HTTP/1.1\r\nHost: {url.netloc}\r\n"
            "Connection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 0\r\n\r\n".encode()
        )

    def _tls_context(self) -> ssl.SSLContext:
        verify = self.api.verify
        context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if self.api.cert:
            context.load_cert_chain(*self.api.cert)
        return context


async def _outcome(future: Future[Result]) -> Result:
    try:
        return await asyncio.wrap_future(future)
    except APIError as error:
        if error.status_code in (502, 503, 504):  # From a proxy, such as Docker Desktop's.
            raise engine_away() from None
        raise
    except OSError:
        raise engine_away() from None
