"""Bounds the calls of each tenant to this process: their rate, their number and their size."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from workcell._tenant_limits import LimitsOf

BURST_SECONDS = 4
# A request's size is known only once it has come, so only this many of a tenant's are read at once.
RECEIVED_AT_ONCE = 4
# gRPC copies each message on the event loop, at about ten times this speed.
RECEIVED_BYTES_PER_SECOND = 64 * 1024**2
PACING_SLACK_SECONDS = 0.05


class Throttle:
    def __init__(self, limits_of: LimitsOf, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits_of = limits_of
        self._clock = clock
        # When the calls so far would have ended, had they come evenly at the allowed rate.
        self._busy_until: dict[str, float] = {}
        self._received_until: dict[str, float] = {}
        self._open: Counter[str] = Counter()
        self._reserved_bytes: Counter[str] = Counter()
        self.receiving: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(RECEIVED_AT_ONCE)
        )

    async def pace(self, tenant: str, size: int) -> None:
        """Waits for as long as the tenant's bytes so far take at the allowed rate."""
        now = self._clock()
        start = max(now - PACING_SLACK_SECONDS, self._received_until.get(tenant, 0))
        until = self._received_until[tenant] = start + size / RECEIVED_BYTES_PER_SECOND
        if until > now:
            await asyncio.sleep(until - now)

    @contextmanager
    def reserve_memory(self, tenant: str, size: int) -> Iterator[None]:
        limits = self._limits_of(tenant)
        if self._reserved_bytes[tenant] + size > limits.request_bytes:
            raise limits.exceeded("request_bytes", "Send large files as an artifact")
        self._reserved_bytes[tenant] += size
        try:
            yield
        finally:
            self._reserved_bytes[tenant] -= size

    @contextmanager
    def call(self, tenant: str) -> Iterator[None]:
        limits, now = self._limits_of(tenant), self._clock()
        busy_until = max(now, self._busy_until.get(tenant, now))
        if busy_until - now >= BURST_SECONDS:
            raise limits.exceeded("requests_per_second", "Call less often")
        if self._open[tenant] >= limits.open_calls:
            raise limits.exceeded("open_calls", "Close a stream")
        self._busy_until[tenant] = busy_until + 1 / limits.requests_per_second
        self._open[tenant] += 1
        try:
            yield
        finally:
            self._open[tenant] -= 1
