"""What one tenant may use. The operator's own tenant has no such limits."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    StringConstraints,
    TypeAdapter,
    ValidationError,
)

from workcell.errors import ResourceExhaustedError

TENANT_NAME = "[a-z0-9][a-z0-9_-]{0,62}"
EVERY_TENANT = "*"
BURST_SECONDS = 4
# A request's size is known only once it has come, so only this many of a tenant's are read at once.
RECEIVED_AT_ONCE = 4
# gRPC copies each message on the event loop, at about ten times this speed.
RECEIVED_BYTES_PER_SECOND = 64 * 1024**2
PACING_SLACK_SECONDS = 0.05


class TenantLimits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)

    requests_per_second: float = Field(50, gt=0)
    open_calls: NonNegativeInt = 500
    request_bytes: NonNegativeInt = 512 * 1024**2
    running_tasks: NonNegativeInt = 16
    sandboxes: NonNegativeInt = 32
    sandbox_disk_bytes: NonNegativeInt = 32 * 1024**3
    sandbox_memory_bytes: NonNegativeInt = 16 * 1024**3
    stored_bytes: NonNegativeInt = 10 * 1024**3
    daily_usd: float = Field(50, ge=0)
    daily_unpriced_tokens: NonNegativeInt = 50_000_000

    def exceeded(self, name: str, cure: str) -> ResourceExhaustedError:
        return ResourceExhaustedError(
            f"TENANT_{name.upper()}",
            f"This tenant is at its limit of {getattr(self, name):,.15g} for {name}. {cure}, or "
            "have the operator raise it in WORKCELL_TENANT_LIMITS.",
        )


TenantOrAll = Annotated[str, StringConstraints(pattern=rf"^(\*|{TENANT_NAME})$")]


def _parse(text: Any) -> Any:
    """A tenant's entry takes what it leaves out from the entry `*`."""
    if not isinstance(text, str):
        return text
    try:
        given = TypeAdapter(dict[TenantOrAll, TenantLimits]).validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(": ".join([*map(str, problem["loc"]), problem["msg"]])) from None
    shared = given.get(EVERY_TENANT, TenantLimits())
    return {
        tenant: shared.model_copy(update=own.model_dump(exclude_unset=True))
        for tenant, own in given.items()
    }


LimitsByTenant = Annotated[dict[str, TenantLimits], BeforeValidator(_parse)]
LimitsOf = Callable[[str], TenantLimits]


class Throttle:
    """Bounds the calls of each tenant to this process: their rate, their number and their size."""

    def __init__(self, limits_of: LimitsOf, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits_of = limits_of
        self._clock = clock
        # When the calls so far would have ended, had they come evenly at the allowed rate.
        self._paid_off: dict[str, float] = {}
        self._received_until: dict[str, float] = {}
        self._open: Counter[str] = Counter()
        self._held_bytes: Counter[str] = Counter()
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
    def holding(self, tenant: str, size: int) -> Iterator[None]:
        limits = self._limits_of(tenant)
        if self._held_bytes[tenant] + size > limits.request_bytes:
            raise limits.exceeded("request_bytes", "Send large files as an artifact")
        self._held_bytes[tenant] += size
        try:
            yield
        finally:
            self._held_bytes[tenant] -= size

    @contextmanager
    def call(self, tenant: str) -> Iterator[None]:
        limits, now = self._limits_of(tenant), self._clock()
        paid_off = max(now, self._paid_off.get(tenant, now))
        if paid_off - now >= BURST_SECONDS:
            raise limits.exceeded("requests_per_second", "Call less often")
        if self._open[tenant] >= limits.open_calls:
            raise limits.exceeded("open_calls", "Close a stream")
        self._paid_off[tenant] = paid_off + 1 / limits.requests_per_second
        self._open[tenant] += 1
        try:
            yield
        finally:
            self._open[tenant] -= 1
