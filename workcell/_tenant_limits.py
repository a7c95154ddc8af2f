"""What one tenant may use. The operator's own tenant has no such limits."""

from collections.abc import Callable
from typing import Annotated, Any

import pydantic

from workcell.errors import ResourceExhaustedError

TENANT_HEADER = "workcell-tenant"
TENANT_NAME = "[a-z0-9][a-z0-9_-]{0,62}"
EVERY_TENANT = "*"


class TenantLimits(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, strict=True
    )

    requests_per_second: float = pydantic.Field(50, gt=0)
    open_calls: pydantic.NonNegativeInt = 500
    request_bytes: pydantic.NonNegativeInt = 512 * 1024**2
    running_tasks: pydantic.NonNegativeInt = 16
    sandboxes: pydantic.NonNegativeInt = 32
    sandbox_disk_bytes: pydantic.NonNegativeInt = 32 * 1024**3
    sandbox_memory_bytes: pydantic.NonNegativeInt = 16 * 1024**3
    paused_sandboxes: pydantic.NonNegativeInt = 256
    checkpoints: pydantic.NonNegativeInt = 128
    checkpoint_bytes: pydantic.NonNegativeInt = 32 * 1024**3
    cached_images: pydantic.NonNegativeInt = 8
    stored_bytes: pydantic.NonNegativeInt = 10 * 1024**3
    daily_usd: float = pydantic.Field(50, ge=0)
    daily_unpriced_tokens: pydantic.NonNegativeInt = 50_000_000

    def exceeded(self, name: str, remedy: str) -> ResourceExhaustedError:
        return ResourceExhaustedError(
            f"TENANT_{name.upper()}",
            f"This tenant is at its limit of {getattr(self, name):,.15g} for {name}. {remedy}, or "
            "have the operator raise it in WORKCELL_TENANT_LIMITS.",
        )


TenantOrAll = Annotated[str, pydantic.StringConstraints(pattern=rf"^(\*|{TENANT_NAME})$")]


def _parse(text: Any) -> Any:
    """A tenant's entry takes what it leaves out from the entry `*`."""
    if not isinstance(text, str):
        return text
    try:
        given = pydantic.TypeAdapter(dict[TenantOrAll, TenantLimits]).validate_json(text)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(": ".join([*map(str, problem["loc"]), problem["msg"]])) from None
    shared = given.get(EVERY_TENANT, TenantLimits())
    return {
        tenant: shared.model_copy(update=own.model_dump(exclude_unset=True))
        for tenant, own in given.items()
    }


LimitsByTenant = Annotated[dict[str, TenantLimits], pydantic.BeforeValidator(_parse)]
LimitsOf = Callable[[str], TenantLimits]
