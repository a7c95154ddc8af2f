"""Copies the sandbox services' counts of sandbox time into the store.

They do the counting, since callers can reach them without this service, and only they know when a
sandbox expires or is paused.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from agent_service.store.usage import UsageLedger
from agent_service.workspace.placement import Placement
from agent_service.workspace.sandbox_locator import SandboxLocator
from workcell._server.filters import HOUR_SECONDS
from workcell._server.logs import log
from workcell.errors import WorkcellError

COLLECT_SECONDS = 30.0
# A report or a shutdown waits this long for a sandbox service, and then goes on without it.
WAIT_SECONDS = 2.0


class SandboxTimeCollector:
    def __init__(
        self,
        ledger: UsageLedger,
        locator: SandboxLocator,
        placement: Placement,
    ) -> None:
        self._ledger = ledger
        self._locator = locator
        self._placement = placement
        self._under_way: dict[str, tuple[asyncio.Task[None], float]] = {}
        # By address, the time before which its hours are complete, and stored.
        self._complete_until: dict[str, int] = {}

    async def catch_up(self) -> None:
        """Takes in all that has been counted up to now, from every service that answers."""
        addresses = await self._placement.addresses()
        for gone in self._under_way.keys() - {self._placement.own_address, *addresses}:
            self._under_way.pop(gone)[0].cancel()
            self._complete_until.pop(gone, None)
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                await asyncio.gather(*map(self._collect_anew, addresses))

    @asynccontextmanager
    async def collecting(self) -> AsyncIterator[None]:
        """From this replica's own service, to the last: its data folder may go when it does."""
        repeating = asyncio.create_task(self._keep_collecting())
        try:
            yield
        finally:
            repeating.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    await self._collect_own()
            for collection, _ in self._under_way.values():
                collection.cancel()

    async def _keep_collecting(self) -> None:
        while True:
            await asyncio.sleep(COLLECT_SECONDS)
            await self._collect_own()

    async def _collect_own(self) -> None:
        await asyncio.gather(*map(self._collect_anew, self._placement.metered_addresses()))

    async def _collect_anew(self, address: str) -> None:
        """Waits for a collection that begins after this call. Callers share it, one at a time."""
        asked_at, began_at = time.monotonic(), -1.0
        while began_at < asked_at:
            if address not in self._under_way or self._under_way[address][0].done():
                collecting = asyncio.create_task(self._collect(address))
                self._under_way[address] = collecting, time.monotonic()
            collection, began_at = self._under_way[address]
            await asyncio.wait([collection])

    async def _collect(self, address: str) -> None:
        try:
            async with asyncio.timeout(COLLECT_SECONDS):
                hours = await self._locator.metered_hours(
                    address, self._complete_until.get(address, 0)
                )
            await self._ledger.record_sandbox_time(hours)
        except (WorkcellError, TimeoutError) as error:
            log.info("sandbox_time_not_collected", address=address, cause=str(error))
            self._complete_until.pop(address, None)  # a restart adds the time that it was down for
        else:
            if hours:  # a slow adoption or a clock that is set back adds to the hour before
                self._complete_until[address] = hours[-1].start_time.seconds - HOUR_SECONDS
