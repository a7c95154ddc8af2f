"""The agent service as a process."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

from agent_service.api.admission import Admission
from agent_service.api.commands import CommandsApi
from agent_service.api.console import ConsoleApi
from agent_service.api.detection import DetectionApi
from agent_service.api.models import ModelsApi
from agent_service.api.sandbox_relay import SandboxRelay
from agent_service.api.scoped_tokens import ScopedTokensApi
from agent_service.api.status import StatusApi
from agent_service.api.step_diffs import StepDiffsApi
from agent_service.api.storage import StorageApi
from agent_service.api.tasks import TasksApi
from agent_service.api.usage import UsageApi
from agent_service.dispatch.janitor import Janitor
from agent_service.dispatch.local import LocalBackend, lock_data_dir
from agent_service.dispatch.protocol import Backend
from agent_service.dispatch.webhook import publishing
from agent_service.extras import install_hint
from agent_service.frontends.options import add_http_option, open_frontends
from agent_service.memory.embeddings import open_embeddings
from agent_service.memory.recall import Memory
from agent_service.model.stack import open_models
from agent_service.prompts import Prompts
from agent_service.runner.run import Services
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.secret_key import load_key
from agent_service.store.vault import Vault
from agent_service.telemetry.metrics import keep_checking, keep_counting
from agent_service.tools.catalog import open_catalog
from agent_service.tools.permissions.policy import read_rules
from agent_service.workspace.cache.setup_cache import SharedCache
from agent_service.workspace.sandbox_services import SandboxClients
from agent_service.workspace.sandbox_time import SandboxTimeCollector
from workcell._common.channels import DEFAULT_AGENT_ADDRESS, DEFAULT_SANDBOX_ADDRESS
from workcell._server.auth import Authenticator
from workcell._server.gateway import Gateway
from workcell._server.health import Health
from workcell._server.logs import configure_logging
from workcell._server.masking import Masker
from workcell._server.serving import serving
from workcell._server.startup import Addresses, Service, run_service, service_parser
from workcell._server.tokens import TokenFile
from workcell.agent.v1 import agent_pb2
from workcell.errors import ConfigurationError


def main(argv: list[str]) -> int:
    parser = service_parser("agent", DEFAULT_AGENT_ADDRESS)
    parser.add_argument("--sandbox", default=DEFAULT_SANDBOX_ADDRESS, metavar="ADDR")
    add_http_option(parser)
    return run_service("agent", _prepare, parser.parse_args(argv))


def _prepare(options: argparse.Namespace, stack: ExitStack) -> Service:
    settings = AgentSettings.load()
    backend = _choose_backend(options, settings, stack)
    key = load_key(settings)
    masker = Masker([key, settings.operator_token(), *settings.secret_values()])
    configure_logging(settings.log_level, masker)
    return _serve(options, settings, backend, Vault(key), masker)


def _choose_backend(
    options: argparse.Namespace, settings: AgentSettings, stack: ExitStack
) -> Backend:
    """A command's private instance must never take a cluster's tasks."""
    is_cluster = settings.database_url or settings.temporal_address or settings.sandbox_services
    if options.ephemeral or not is_cluster:
        stack.enter_context(lock_data_dir(settings))
        return LocalBackend(settings, options.sandbox, plaintext=options.plaintext)
    try:
        from agent_service.dispatch.cluster.backend import ClusterBackend
    except ImportError as error:
        raise ConfigurationError(
            f"A cluster needs the `cluster` extra ({error}). {install_hint('cluster')}"
        ) from None
    return ClusterBackend(settings, options.sandbox, plaintext=options.plaintext)


@asynccontextmanager
async def _serve(
    options: argparse.Namespace,
    settings: AgentSettings,
    backend: Backend,
    vault: Vault,
    masker: Masker,
) -> AsyncIterator[Addresses]:
    """Wires the service by hand, from the bottom up."""
    async with AsyncExitStack() as stack:
        stack.push_async_callback(backend.database.close)
        await backend.database.migrate()
        store = Store(backend.database, vault, settings)
        hub, placement = await stack.enter_async_context(backend.connected(store))
        await stack.enter_async_context(
            publishing(store.outbox, settings, ephemeral=options.ephemeral)
        )
        sandboxes = SandboxClients(placement, store.leases, settings)
        sandbox_time = SandboxTimeCollector(store.usage, sandboxes.locator, placement)
        if not options.ephemeral:  # whose database goes when it does
            await stack.enter_async_context(sandbox_time.collecting())
        counting = keep_counting(store.task_lists.whole_queue, settings)
        stack.callback(asyncio.create_task(counting).cancel)
        stack.callback(asyncio.create_task(keep_checking(store.database.health_problem)).cancel)
        janitor = Janitor(store, sandboxes, settings)
        stack.callback(asyncio.create_task(janitor.run()).cancel)

        choice = await store.model_choice.at_start()
        models = await stack.enter_async_context(open_models(settings, store.replies, choice))
        models_api = ModelsApi(models, store.model_choice)
        await stack.enter_async_context(models_api.following_other_replicas())
        status_api = StatusApi(store, models, settings)
        stack.callback(asyncio.create_task(status_api.keep_reporting()).cancel)
        embed = await stack.enter_async_context(open_embeddings(settings, models.endpoint))
        memory = Memory(store.memories, settings, embed)
        catalog = open_catalog(settings, models, store, memory, sandboxes)
        services = Services(
            settings=settings,
            store=store,
            hub=hub,
            models=models,
            prompts=Prompts(settings.prompts_dir),
            sandboxes=sandboxes,
            janitor=janitor,
            setup_cache=SharedCache(settings, vault.digest),
            catalog=await stack.enter_async_context(catalog),
            memory=memory,
            operator_rules=read_rules(settings.permission_rules_path),
            masker=masker.without_words(),
        )

        admission = Admission(services)
        dispatcher = backend.dispatcher(services, admission)
        relay = SandboxRelay(sandboxes)
        tenant_tokens = TokenFile(settings.token_list_path())
        authenticator = Authenticator(
            settings.operator_token(), tenant_tokens, vault.digest, store.console_sessions.find
        )
        console = ConsoleApi(authenticator, store, services.masker)
        gateway = Gateway(
            agent_pb2.DESCRIPTOR.services_by_name["AgentService"],
            [
                TasksApi(services, admission, dispatcher),
                StepDiffsApi(store, services.masker),
                StorageApi(store, settings.max_upload_bytes, services.masker),
                models_api,
                status_api,
                UsageApi(store.usage, sandbox_time),
                CommandsApi(relay),
                ScopedTokensApi(authenticator, store.tasks, relay),
                console,
                DetectionApi(store.artifacts, sandboxes, janitor),
            ],
            settings.operator_token(),
            settings,
            Health(store.database.health_problem),
            authenticator=authenticator,
            relay=relay,
        )
        async with (
            open_frontends(gateway, console, options) as url,
            serving(gateway, options.listen, settings, plaintext=options.plaintext) as address,
            dispatcher.running(),
        ):
            yield {"listening": address, "http": url}
