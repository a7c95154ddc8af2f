"""Shares the limited number of sandboxes among tenants."""

import asyncio

from workcell._server.auth import OPERATOR_TENANT
from workcell._server.fair_queue import FairQueue

# One slot in this many is kept for tenants that have fewer sandboxes than a task with checks needs.
RESERVE_SHARE = 16
FEW_SANDBOXES = 2


class Slots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._queue: FairQueue[asyncio.Event] = FairQueue()

    async def acquire(self, tenant: str) -> None:
        self._queue.add(tenant, granted := asyncio.Event())
        self._grant()
        try:
            await granted.wait()
        except asyncio.CancelledError:
            self._queue.discard(tenant, granted)
            if granted.is_set():
                self.release(tenant)
            raise

    def occupy(self, tenant: str) -> None:
        """For a sandbox that exists already, whether or not there is room."""
        self._queue.held[tenant] += 1

    def release(self, tenant: str) -> None:
        self._queue.release(tenant)
        self._grant()

    def _grant(self) -> None:
        while turns := [turn for turn in self._queue.in_turn() if self._has_room(turn[0])]:
            tenant, granted = turns[0]
            self._queue.take(tenant, granted)
            granted.set()

    def _has_room(self, tenant: str) -> bool:
        held = self._queue.held
        may_use_reserve = tenant == OPERATOR_TENANT or held[tenant] < FEW_SANDBOXES
        return held.total() < self._count - (0 if may_use_reserve else self._count // RESERVE_SHARE)
