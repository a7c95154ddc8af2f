"""The sandbox service that a run of Inspect uses, and the sandboxes that the run has there."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Self

from workcell._client.connection import new_id
from workcell._client.launcher import private_services
from workcell._client.sandbox import Sandbox
from workcell._client.sandbox_client import SandboxClient
from workcell.errors import WorkcellError
from workcell.inspect.config import WorkcellConfig
from workcell.settings import Settings

RUN_LABEL = "inspect-run"
# A model or a person may think for longer than a sandbox lives unused.
KEEP_ALIVE_SECONDS = 60


class InspectSettings(Settings):
    inspect_server: str = ""
    inspect_plaintext: bool = False

    def client(self) -> SandboxClient:
        return SandboxClient(self.inspect_server, plaintext=self.inspect_plaintext)


class Session:
    def __init__(
        self, settings: InspectSettings, client: SandboxClient, resources: AsyncExitStack
    ) -> None:
        self.settings, self._client, self._resources = settings, client, resources
        self._id = new_id()
        self._in_use: set[Sandbox] = set()
        self._keeping_alive = asyncio.create_task(self._keep_alive())

    @classmethod
    async def open(cls) -> Self:
        """With no server named, it starts a private one, as the command line does."""
        settings = await asyncio.to_thread(InspectSettings.load)
        async with AsyncExitStack() as stack:
            if settings.inspect_server:
                client = settings.client()
            else:
                services = await stack.enter_async_context(private_services(agent=False))
                client = services.sandbox_client()
            await stack.enter_async_context(client)
            await client.check_service()
            return cls(settings, client, stack.pop_all())

    async def create(self, config: WorkcellConfig) -> Sandbox:
        sandbox = await self._client.create(config.spec(labels={RUN_LABEL: self._id}))
        self._in_use.add(sandbox)
        return sandbox

    async def delete(self, sandbox: Sandbox) -> None:
        self._in_use.discard(sandbox)
        await sandbox.delete()

    async def close(self, *, keep: bool) -> list[str]:
        """Gives the ids of the sandboxes that outlive it."""
        self._keeping_alive.cancel()
        async with self._resources:
            if not self.settings.inspect_server:
                return []
            # By label, since a sample that was cancelled early never learned its sandbox's id.
            left = await sandboxes_of_runs(self._client, self._id)
            if keep:
                return [sandbox.id for sandbox in left]
            await asyncio.gather(*(sandbox.delete() for sandbox in left))
            return []

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            for sandbox in list(self._in_use):
                with suppress(WorkcellError):  # the sample's next call reports it
                    await sandbox.describe()


async def sandboxes_of_runs(client: SandboxClient, run_id: str = "") -> list[Sandbox]:
    """Those of one run of Inspect, or of any."""
    runs = {each.id: each.spec.labels.get(RUN_LABEL) for each in await client.sandboxes()}
    return [Sandbox(client, name) for name, run in runs.items() if run and run_id in ("", run)]
