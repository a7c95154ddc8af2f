"""The backend for one replica of a cluster."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from sqlalchemy import Connection, insert, select

from agent_service.dispatch.cluster import temporal
from agent_service.dispatch.cluster.dispatcher import TemporalDispatcher
from agent_service.dispatch.cluster.hub import ClusterHub
from agent_service.dispatch.cluster.shared_services import SharedPlacement
from agent_service.dispatch.cluster.sidecars import SidecarPlacement
from agent_service.dispatch.protocol import Admitter
from agent_service.runner.run import Services
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.database import advisory_lock
from agent_service.store.postgres.database import PostgresDatabase
from agent_service.store.schema import cluster
from agent_service.store.vault import Vault
from agent_service.workspace.placement import Placement
from workcell._common.channels import is_local
from workcell.errors import ConfigurationError, FailedPreconditionError


class ClusterBackend:
    def __init__(self, settings: AgentSettings, sidecar: str, *, plaintext: bool) -> None:
        if not (settings.database_url or settings.temporal_address):
            raise ConfigurationError(
                "WORKCELL_SANDBOX_SERVICES is for a cluster. On one machine, use --sandbox."
            )
        if not (settings.database_url and settings.temporal_address):
            raise ConfigurationError(
                "A cluster needs both WORKCELL_DATABASE_URL and WORKCELL_TEMPORAL_ADDRESS, and one "
                "machine needs neither. Set the other one, or unset this one."
            )
        if not (settings.token and settings.secret_key):
            raise ConfigurationError(
                "Replicas must share WORKCELL_TOKEN and WORKCELL_SECRET_KEY, so none is generated. "
                "Set both, to the same long random values on every replica."
            )
        given_in = "WORKCELL_SANDBOX_SERVICES" if settings.sandbox_services else "--sandbox"
        for address in settings.sandbox_services or [sidecar]:
            if is_local(address) and not is_local(settings.temporal_address):
                raise ConfigurationError(
                    f"Other replicas can't reach this one's sandbox service at {address}. Give "
                    f"{given_in} an address that means the same on every machine."
                )
        self._settings = settings
        self._sidecar = sidecar
        self._plaintext = plaintext
        url = settings.database_url.get_secret_value()
        self.database = PostgresDatabase(
            url, settings.database_connections, ca=settings.tls_ca, plaintext=plaintext
        )

    @asynccontextmanager
    async def connected(self, store: Store) -> AsyncIterator[tuple[ClusterHub, Placement]]:
        settings, plaintext = self._settings, self._plaintext
        self._name = await self.database.run(partial(_agree_on_name, store.vault))
        self._client = await temporal.connect(settings, plaintext=plaintext)
        await store.tokens.publish(settings.token_list_path())
        self._placement = (
            SharedPlacement(settings, store, plaintext=plaintext)
            if settings.sandbox_services
            else SidecarPlacement(self._sidecar, settings, store, plaintext=plaintext)
        )
        copying = asyncio.create_task(store.tokens.keep_published(settings.token_list_path()))
        announcing = asyncio.create_task(self._placement.keep_announcing())
        try:
            async with ClusterHub(self.database.parameters).connected() as hub:
                yield hub, self._placement
        finally:
            copying.cancel()
            announcing.cancel()
            await self._placement.close()

    def dispatcher(self, services: Services, admitter: Admitter) -> TemporalDispatcher:
        return TemporalDispatcher(services, admitter, self._client, self._name, self._placement)


def _agree_on_name(vault: Vault, connection: Connection) -> str:
    """It names the task queues, so that two clusters in one namespace keep their own tasks."""
    advisory_lock(connection, "cluster")
    sealed = connection.scalar(select(cluster.c.sealed_name))
    if not sealed:
        sealed = vault.seal(f"workcell-{secrets.token_hex(6)}".encode())
        connection.execute(insert(cluster), {"sealed_name": sealed})
    try:
        return vault.unseal(sealed).decode()
    except FailedPreconditionError:
        raise ConfigurationError(
            "WORKCELL_SECRET_KEY is not the one that this cluster was started with. Give every "
            "replica that one."
        ) from None
