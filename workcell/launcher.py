"""A private instance of the services, which lives as long as one block of code."""

import asyncio
import fcntl
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from workcell.client import Client
from workcell.errors import ConfigurationError
from workcell.processes import (
    Process,
    Service,
    ask_to_stop,
    listening_address,
    sandbox_environment,
    service_process,
)
from workcell.sandbox_client import SandboxClient
from workcell.settings import ENV_FILE_VARIABLE, read_environment

FOLDER_PREFIX = "workcell-run-"
# Long enough for a first start, which builds the sandbox image.
START_SECONDS = 3600
# Nobody restarts a private service, so there is little to wait for.
RECONNECT_SECONDS = 2
LOG_POLL_SECONDS = 0.2
# The path of a socket may have only about 100 bytes.
MAX_TEMP_PATH_BYTES = 60

# A private instance must not join the cluster, or use the secrets, of a server on this machine.
_SERVER_ONLY = tuple(
    f"WORKCELL_{name}"
    for name in ("TOKEN", "SANDBOX_TOKEN", "SECRET_KEY", "DATABASE_URL", "TEMPORAL_", "TLS_")
)


@dataclass(frozen=True)
class PrivateServices:
    agent_address: str
    sandbox_address: str
    token: str

    def client(self) -> Client:
        return Client(
            self.agent_address,
            token=self.token,
            plaintext=True,
            reconnect_seconds=RECONNECT_SECONDS,
        )

    def sandbox_client(self) -> SandboxClient:
        return SandboxClient(
            self.sandbox_address,
            token=self.token,
            plaintext=True,
            reconnect_seconds=RECONNECT_SECONDS,
        )


@asynccontextmanager
async def private_services(*, agent: bool = True) -> AsyncIterator[PrivateServices]:
    """Its tasks, artifacts and containers end with the block, or with this process if that dies."""
    async with AsyncExitStack() as stack:
        folder, lock = stack.enter_context(_run_folder())
        services = PrivateServices(
            f"unix:{folder}/agent.sock", f"unix:{folder}/sandbox.sock", secrets.token_urlsafe()
        )
        environment = _environment(folder, services.token)
        plans: dict[Service, list[str]] = {"sandbox": ["--listen", services.sandbox_address]}
        if agent:
            plans["agent"] = ["--listen", services.agent_address]
            plans["agent"] += ["--sandbox", services.sandbox_address]
        started = []
        for service, arguments in plans.items():
            # A file, not a pipe: a service logs as it clears up, even once we are dead.
            log = stack.enter_context((folder / f"{service}.log").open("ab"))
            process = service_process(
                service,
                *(*arguments, "--ephemeral"),
                env=sandbox_environment(environment) if service == "sandbox" else environment,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,  # Ctrl-C is for us, who stop the task first
            )
            started.append((await stack.enter_async_context(process), Path(log.name)))
        for running, log_path in started:
            stack.callback(ask_to_stop, running)
            relay = _relay(stack.enter_context(log_path.open(errors="replace")))
            stack.callback(asyncio.create_task(relay).cancel)
        # The agent first: it need not wait for an image to say that it has no key.
        for running, log_path in reversed(started):
            await _until_ready(running, log_path)
        yield services


@asynccontextmanager
async def agent_client(server: str | None, plaintext: bool = False) -> AsyncIterator[Client]:
    """A client of the server, or of a private instance if none is named."""
    if server:
        async with Client(server, plaintext=plaintext) as client:
            yield client
    else:
        async with private_services() as services, services.client() as client:
            yield client


def _environment(folder: Path, token: str) -> dict[str, str]:
    kept = {k: v for k, v in read_environment().items() if not k.startswith(_SERVER_ONLY)}
    return kept | {
        ENV_FILE_VARIABLE: os.devnull,
        "WORKCELL_DATA_DIR": str(folder),
        "WORKCELL_TOKEN": token,
    }


async def _until_ready(process: Process, log_path: Path) -> None:
    with suppress(TimeoutError):
        if await asyncio.wait_for(listening_address(process), START_SECONDS):
            return
    log = await asyncio.to_thread(log_path.read_text, errors="replace")
    cause = log.strip().rpartition("\n")[2]
    if cause.startswith("error: "):
        raise ConfigurationError(cause.removeprefix("error: "))
    raise ConfigurationError(f"The {log_path.stem} service did not start. {cause}")


async def _relay(log: IO[str]) -> None:
    """Shows what a service says to people, and its log only if a level for that is set."""
    verbose = bool(read_environment().get("WORKCELL_LOG_LEVEL"))
    unfinished = ""
    while True:
        await asyncio.sleep(LOG_POLL_SECONDS)
        *lines, unfinished = (unfinished + log.read()).split("\n")
        for line in lines:
            routine = line.startswith("{") and '"level": "error"' not in line
            if not line.startswith("error: ") and (verbose or not routine):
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
