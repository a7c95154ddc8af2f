"""The agent service as a process."""

import argparse
import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

import filelock

from agent_service.api.admission import Admission
from agent_service.api.commands import CommandsApi
from agent_service.api.storage import StorageApi
from agent_service.api.tasks import TasksApi
from agent_service.dispatch.janitor import Janitor
from agent_service.dispatch.local import LocalDispatcher
from agent_service.dispatch.webhook import publishing
from agent_service.frontends.options import add_http_option, open_frontends
from agent_service.journal.hub import Hub
from agent_service.memory.embeddings import open_embeddings
from agent_service.memory.recall import Memory
from agent_service.model.stack import open_models
from agent_service.prompts import Prompts
from agent_service.runner.services import Services
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.secret_key import check_key, load_key
from agent_service.store.sqlite.database import DATABASE_FILE, SqliteDatabase
from agent_service.store.vault import Vault
from agent_service.telemetry.metrics import keep_counting
from agent_service.tools.catalog import open_catalog
from agent_service.tools.permissions.rules import read_rules
from agent_service.workspace.sandbox_services import SandboxClients
from workcell._common.channels import DEFAULT_AGENT_ADDRESS, DEFAULT_SANDBOX_ADDRESS
from workcell._server.gateway import Gateway
from workcell._server.health import Health
from workcell._server.logs import configure_logging
from workcell._server.masking import Masker
from workcell._server.serving import serving
from workcell._server.startup import Addresses, Service, run_service, service_parser
from workcell.agent.v1 import agent_pb2
from workcell.errors import ConfigurationError

if TYPE_CHECKING:
    from agent_service.dispatch.cluster.replica import Replica

# Long enough for a predecessor that has had its SIGTERM to let go.
LOCK_WAIT_SECONDS = 3


def main(argv: list[str]) -> int:
    parser = service_parser("agent", DEFAULT_AGENT_ADDRESS)
    parser.add_argument("--sandbox", default=DEFAULT_SANDBOX_ADDRESS, metavar="ADDR")
    add_http_option(parser)
    return run_service("agent", _prepare, parser.parse_args(argv))


def _prepare(options: argparse.Namespace, stack: ExitStack) -> Service:
    settings = AgentSettings.load()
    replica = _replica(options, settings)
    key = load_key(settings)
    masker = Masker([key, settings.operator_token(), *settings.secret_values()])
    configure_logging(settings.log_level, masker)
    if not replica:
        stack.enter_context(_only_process(settings))
    return _serve(options, settings, Vault(key), masker, replica)


def _replica(options: argparse.Namespace, settings: AgentSettings) -> "Replica | None":
    """None on one machine. A command's private instance must never take a cluster's tasks."""
    if options.ephemeral or not (settings.database_url or settings.temporal_address):
        return None
    try:
        from agent_service.dispatch.cluster.replica import Replica
    except ImportError as error:
        raise ConfigurationError(
            f"A cluster needs an extra: pip install 'workcell[cluster]' ({error})."
        ) from None
    return Replica(settings, options.sandbox, plaintext=options.plaintext)


@contextmanager
def _only_process(settings: AgentSettings) -> Iterator[None]:
    """A second process would take the first one's live tasks for abandoned ones."""
    lock = filelock.FileLock(settings.data_dir / "agent.lock", timeout=LOCK_WAIT_SECONDS)
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
        (settings.data_dir / DATABASE_FILE).touch(mode=0o600)
    except filelock.Timeout:
        raise ConfigurationError(
            f"Another agent service is using {settings.data_dir}. Stop it, or give this one "
            "another WORKCELL_DATA_DIR."
        ) from None
    except OSError as error:
        raise ConfigurationError(
            f"Can't use the data folder: {error}. Set WORKCELL_DATA_DIR to a writable one."
        ) from None
    try:
        yield
    finally:
        lock.release()


@asynccontextmanager
async def _serve(
    options: argparse.Namespace,
    settings: AgentSettings,
    vault: Vault,
    masker: Masker,
    replica: "Replica | None",
) -> AsyncIterator[Addresses]:
    async with _open_services(options, settings, vault, masker, replica) as services:
        admission = Admission(services)
        dispatcher = (
            replica.dispatcher(services, admission) if replica else LocalDispatcher(services)
        )
        gateway = Gateway(
            agent_pb2.DESCRIPTOR.services_by_name["AgentService"],
            [
                TasksApi(services, admission, dispatcher),
                StorageApi(services.store, settings.max_upload_bytes),
                CommandsApi(services.sandboxes),
            ],
            settings.operator_token(),
            settings,
            Health(services.store.database.health_problem),
        )
        async with (
            open_frontends(gateway, options) as url,
            serving(gateway, options.listen, settings, plaintext=options.plaintext) as address,
            dispatcher.running(),
        ):
            yield {"listening": address, "http": url}


@asynccontextmanager
async def _open_services(
    options: argparse.Namespace,
    settings: AgentSettings,
    vault: Vault,
    masker: Masker,
    replica: "Replica | None",
) -> AsyncIterator[Services]:
    async with AsyncExitStack() as stack:
        database = (
            replica.database
            if replica
            else SqliteDatabase(settings.data_dir / DATABASE_FILE, settings.disk_reserve_bytes)
        )
        stack.push_async_callback(database.close)
        await database.migrate()
        if not replica:  # a cluster checks its key as it agrees on its name
            await check_key(database, vault, accept_new=settings.accept_new_secret_key)
        store = Store(database, vault, settings)
        await store.tokens.publish(settings.token_list_path())
        if replica:
            hub, sandboxes = await stack.enter_async_context(replica.joined(store))
        else:
            hub = Hub()
            sandboxes = SandboxClients(
                options.sandbox, settings, store.leases, plaintext=options.plaintext
            )
        stack.callback(asyncio.create_task(keep_counting(store.tasks.count_unfinished)).cancel)
        await stack.enter_async_context(
            publishing(store.outbox, settings, ephemeral=options.ephemeral)
        )
        stack.push_async_callback(sandboxes.close)
        janitor = Janitor(store, sandboxes, settings)
        stack.callback(asyncio.create_task(janitor.run()).cancel)
        models = await stack.enter_async_context(open_models(settings, store.replies))
        embed = await stack.enter_async_context(open_embeddings(settings, models.endpoint))
        memory = Memory(store.memories, settings, embed)
        catalog = open_catalog(settings, models, store, memory, sandboxes)
        yield Services(
            settings=settings,
            store=store,
            hub=hub,
            models=models,
            prompts=Prompts(settings.prompts_dir),
            sandboxes=sandboxes,
            janitor=janitor,
            catalog=await stack.enter_async_context(catalog),
            memory=memory,
            operator_rules=read_rules(settings.permission_rules_path),
            masker=masker.without_words(),
        )
