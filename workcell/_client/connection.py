"""What both clients need of a connection: the token, first contact, and when to retry."""

import asyncio
import math
import re
import uuid
from collections.abc import AsyncIterator
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, Self

import grpc
from google.protobuf.duration_pb2 import Duration
from grpc_health.v1 import health_pb2, health_pb2_grpc

from workcell._common.channels import open_channel
from workcell._common.fields import is_repeated
from workcell._common.retries import Metadata, Outage, Request, RetryingConnection, is_outage
from workcell._common.tracing import trace_headers
from workcell._tenant_limits import TENANT_HEADER, TENANT_NAME
from workcell.errors import (
    ConfigurationError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    WorkcellError,
)
from workcell.settings import Settings

RECONNECT_SECONDS = 60.0
# A service that has never answered is more likely missing than restarting.
FIRST_CONTACT_SECONDS = 2.0
HEALTH_TIMEOUT_SECONDS = 10.0
RETRY_PAUSE_SECONDS = 0.1
RATE_LIMITED = "TENANT_REQUESTS_PER_SECOND"


def new_id() -> str:
    return uuid.uuid4().hex


def build(kind: type[Request], **fields: Any) -> Request:
    """A message from keywords, where a dict is a nested message and a duration may be seconds."""
    try:
        return kind(**_converted(kind.DESCRIPTOR, fields))
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InvalidArgumentError("BAD_REQUEST", f"Not a valid {kind.__name__}: {error}") from None


def _converted(descriptor: Any, fields: dict[str, Any]) -> dict[str, Any]:
    converted = dict(fields)
    for name, value in fields.items():
        if not (field := descriptor.fields_by_name.get(name)):
            continue
        inner = field.message_type
        if is_repeated(field):
            if isinstance(value, str):  # protobuf would split it
                raise InvalidArgumentError("BAD_REQUEST", f"{name} takes a list, not a string.")
        elif inner is Duration.DESCRIPTOR and isinstance(value, int | float):
            converted[name] = timedelta(seconds=value)
        elif inner and inner.file.package.startswith("workcell.") and isinstance(value, dict):
            converted[name] = _converted(inner, value)
    return converted


class Connection(RetryingConnection):
    """Make it inside the event loop that uses it, and close it, as with `async with`."""

    service: ClassVar[str]

    def __init__(
        self,
        address: str,
        token: str,
        settings: Settings,
        plaintext: bool,
        reconnect_seconds: float,
        tenant: str = "",
    ) -> None:
        if not (token.isascii() and token.isprintable()):
            raise ConfigurationError("The token is not plain ASCII on one line. Copy it again.")
        if tenant and not re.fullmatch(TENANT_NAME, tenant):
            raise InvalidArgumentError(
                "BAD_TENANT",
                f"{tenant[:80]!r} is not a tenant's name, which has only lower-case letters, "
                "digits, - and _.",
            )
        self.address = address
        self.tenant = tenant
        """Whom the operator's token acts for; empty for the token's own tenant."""
        self._token = token
        self.channel = open_channel(address, settings, plaintext=plaintext)
        self._reconnect_seconds = reconnect_seconds
        self._has_answered = False

    @property
    def metadata(self) -> Metadata:
        """The token, its tenant, and the calling program's trace if it has one."""
        acting = [(TENANT_HEADER, self.tenant)] if self.tenant else []
        return (("authorization", f"Bearer {self._token}"), *acting, *trace_headers().items())

    async def close(self) -> None:
        await self.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def check_service(self) -> None:
        """Every call does this first; it costs nothing once the service has answered."""
        outage = Outage(partial(self.back_off, timeout=FIRST_CONTACT_SECONDS))
        while not self._has_answered:
            health: Any = health_pb2_grpc.HealthStub(self.channel)
            try:
                await health.Check(
                    health_pb2.HealthCheckRequest(service=self.service),
                    timeout=HEALTH_TIMEOUT_SECONDS,
                )
                self._has_answered = True
            except grpc.aio.AioRpcError as error:
                if error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED):
                    raise FailedPreconditionError(
                        "WRONG_SERVICE", f"{self.address} is no {self.service}. Check the port."
                    ) from None
                await outage.wait(UnavailableError("UNAVAILABLE", str(error.details())))

    async def before_attempt(self) -> None:
        await self.check_service()

    async def back_off(
        self, error: WorkcellError, failing_seconds: float, timeout: float = math.inf
    ) -> None:
        if not is_outage(error) and error.reason != RATE_LIMITED:
            raise error
        if failing_seconds >= min(timeout, self._reconnect_seconds):
            if not is_outage(error):
                raise error
            raise UnavailableError(
                error.reason,
                f"Can't reach Workcell at {self.address}. Check the address, or start it with "
                f"`workcell serve`. ({error})",
            )
        await asyncio.sleep(RETRY_PAUSE_SECONDS)


async def join_data(pieces: AsyncIterator[Any]) -> bytes:
    return b"".join([piece.data async for piece in pieces])
