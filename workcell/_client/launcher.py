"""A private instance of the services, which lives as long as one block of code."""

import asyncio
import fcntl
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workcell._client.client import Client
from workcell._client.processes import (
    ServiceName,
    listening_address,
    sandbox_environment,
    service_process,
)
from workcell._client.sandbox_client import SandboxClient
from workcell.errors import ConfigurationError
from workcell.settings import ENV_FILE_VARIABLE, Settings, read_environment, read_or_create_secret

FOLDER_PREFIX = "workcell-run-"
CACHE_FOLDER = "private-cache"
START_SECONDS = 120
MAX_STARTS = 4
# A private service is back in a moment, or never.
RECONNECT_SECONDS = 20
LOG_POLL_SECONDS = 0.2
# The path of a socket may have only about 100 bytes.
MAX_TEMP_PATH_BYTES = 60

# A private instance must not join the cluster, or use the secrets, of a server on this machine.
_SERVER_ONLY = tuple(
    f"WORKCELL_{name}"
    for name in (
        *("TOKEN", "SANDBOX_TOKEN", "SECRET_KEY", "DATABASE_URL", "TEMPORAL_", "CHECKPOINT_DIR"),
        *("TLS_", "SANDBOX_TLS_", "SANDBOX_METRICS_", "AUDIT_", "PREVIEW_", "HTTP_"),
    )
)


@dataclass(frozen=True)
class PrivateServices:
    agent_address: str
    sandbox_address: str
    token: str

    def client(self) -> Client:
        return Client(self.agent_address, **self._options())

    def sandbox_client(self) -> SandboxClient:
        return SandboxClient(self.sandbox_address, **self._options())

    def _options(self) -> dict[str, Any]:
        return {"token": self.token, "plaintext": True, "reconnect_seconds": RECONNECT_SECONDS}


@asynccontextmanager
async def private_services(
    *, agent: bool = True, http: bool = False
) -> AsyncIterator[PrivateServices]:
    """Its tasks, artifacts and containers end with the block, or with this process if that dies."""
    with _run_folder() as (folder, lock):
        services = PrivateServices(
            f"unix:{folder}/agent.sock", f"unix:{folder}/sandbox.sock", secrets.token_urlsafe()
        )
        environment = _environment(folder, services.token) | (_lasting_cache() if agent else {})
        arguments = ["--listen", services.sandbox_address]
        children = [_Child("sandbox", arguments, sandbox_environment(environment), folder, lock)]
        if agent:
            arguments = ["--listen", services.agent_address, "--sandbox", services.sandbox_address]
            arguments += ["--http", _free_address()] if http else []
            children.append(_Child("agent", arguments, environment, folder, lock))
        running = [asyncio.create_task(job) for c in children for job in (c.run(), c.relay_log())]
        try:
            for child in children:
                await child.until_ready()
            yield services
        finally:
            await _stop(running)


@asynccontextmanager
async def agent_client(server: str | None, plaintext: bool = False) -> AsyncIterator[Client]:
    """A client of the server, or of a private instance if none is named."""
    if server:
        async with Client(server, plaintext=plaintext) as client:
            yield client
    else:
        async with private_services() as services, services.client() as client:
            yield client


def _free_address() -> str:
    """Chosen here, so that a service which is started again comes back where the browser looks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _environment(folder: Path, token: str) -> dict[str, str]:
    kept = {k: v for k, v in read_environment().items() if not k.startswith(_SERVER_ONLY)}
    kept.setdefault("WORKCELL_SANDBOX_PATIENCE_SECONDS", str(RECONNECT_SECONDS))
    return kept | {
        ENV_FILE_VARIABLE: os.devnull,
        "WORKCELL_DATA_DIR": str(folder),
        "WORKCELL_TOKEN": token,
    }


def _lasting_cache() -> dict[str, str]:
    """The user's private instances share their checkpoints, and the key that labels a setup's."""
    folder = Settings.load().data_dir.resolve() / CACHE_FOLDER
    try:
        key = read_or_create_secret(folder / "secret-key")
    except OSError:
        key = ""
    if not (key and os.access(folder, os.W_OK)):  # The cache then ends with the instance.
        return {}
    return {"WORKCELL_CHECKPOINT_DIR": str(folder / "checkpoints"), "WORKCELL_SECRET_KEY": key}


async def _stop(running: list[asyncio.Task[None]]) -> None:
    """Outlasts a cancellation, after which the services would be killed with containers left."""
    for task in running:
        task.cancel()
    cancellation = None
    while not all(task.done() for task in running):
        try:
            await asyncio.wait(running)
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation


class _Child:
    def __init__(
        self, name: ServiceName, arguments: list[str], env: dict[str, str], folder: Path, lock: int
    ) -> None:
        self._name = name
        self._arguments = [*arguments, "--ephemeral"]
        # A session of its own, since Ctrl-C is for us, who stop the task first.
        self._options = {"env": env, "pass_fds": [lock], "start_new_session": True}
        self._is_verbose = bool(env.get("WORKCELL_LOG_LEVEL"))
        # A file, not a pipe: a service logs as it clears up, even once we are dead.
        self._log = folder / f"{name}.log"
        self._log.touch()
        self._addresses: asyncio.Queue[str | None] = asyncio.Queue(MAX_STARTS)

    async def run(self) -> None:
        """Starts the service again if it dies, and its tasks go on."""
        with self._log.open("ab") as log:
            for _ in range(MAX_STARTS):
                async with service_process(
                    self._name, *self._arguments, stderr=log, **self._options
                ) as process:
                    self._addresses.put_nowait(address := await listening_address(process))
                    if not address:
                        return
                    await process.wait()

    async def until_ready(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                if await self._addresses.get():
                    return
        cause = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        if cause.startswith("error: "):
            raise ConfigurationError(cause.removeprefix("error: "))
        raise ConfigurationError(f"The {self._name} service did not start. {cause}")

    async def relay_log(self) -> None:
        """Shows what the service says to people, and its errors; the rest if a log level is set."""
        unfinished = ""
        with self._log.open(errors="replace") as log:
            while True:
                await asyncio.sleep(LOG_POLL_SECONDS)
                *lines, unfinished = (unfinished + log.read()).split("\n")
                for line in lines:
                    routine = line.startswith("{") and '"level": "error"' not in line
                    if not line.startswith("error: ") and (self._is_verbose or not routine):
                        print(line, file=sys.stderr, flush=True)


@contextmanager
def _run_folder() -> Iterator[tuple[Path, int]]:
    """A folder and the descriptor that locks it. One that nobody has locked is a dead run's."""
    parent = Path(tempfile.gettempdir())
    if len(os.fsencode(parent)) > MAX_TEMP_PATH_BYTES:
        parent = Path("/tmp")
    for other in parent.glob(f"{FOLDER_PREFIX}*"):
        with suppress(OSError), _locked(other) as lock:
            if os.fstat(lock).st_uid == os.getuid():
                shutil.rmtree(other)
    # It gets its name only once it is locked, or a run that starts now would take it for dead.
    draft = Path(tempfile.mkdtemp(prefix=f".{FOLDER_PREFIX}", dir=parent))
    with _locked(draft) as lock:
        folder = draft.rename(parent / draft.name.removeprefix("."))
        try:
            yield folder, lock
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)
