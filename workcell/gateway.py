"""The one way in. gRPC and every other door reach a service's RPCs through its `Gateway`.

The API object has one method an RPC, named in snake case, that takes `(request, caller)`. A
streamed request is an async iterator, and a streamed reply an async generator. It raises
`WorkcellError`s.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import structlog
from google.protobuf.descriptor import ServiceDescriptor
from pydantic.alias_generators import to_snake

from workcell.auth import Authenticator, Caller
from workcell.errors import WorkcellError

Headers = Mapping[str, str]
"""gRPC's metadata or HTTP's headers, with names in lower case."""

log = structlog.get_logger()


class Gateway:
    def __init__(
        self, service: ServiceDescriptor, api: object, authenticator: Authenticator
    ) -> None:
        self.service = service
        self._methods = {m.name: getattr(api, to_snake(m.name)) for m in service.methods}
        self._authenticator = authenticator

    async def identify(self, headers: Headers) -> Caller:
        """For a door that must know its caller before it reads a body, or that calls no RPC."""
        return await self._authenticator.identify(headers)

    async def call(self, method: str, request: Any, headers: Headers) -> Any:
        async with self._admitted(method, headers) as caller:
            return await self._methods[method](request, caller)

    async def stream(
        self, method: str, request: Any, headers: Headers
    ) -> AsyncGenerator[Any, None]:
        """Read it in one task, and close it there."""
        async with (
            self._admitted(method, headers) as caller,
            aclosing(self._methods[method](request, caller)) as replies,
        ):
            async for reply in replies:
                yield reply

    @asynccontextmanager
    async def _admitted(self, method: str, headers: Headers) -> AsyncIterator[Caller]:
        """Surrounds every call. It logs a fault of ours, and keeps the details from the caller."""
        try:
            yield await self.identify(headers)
        except WorkcellError:
            raise
        except Exception as error:
            log.exception("call_failed", method=method)
            raise WorkcellError(
                "SERVICE_FAULT", "The service failed; its log has the cause."
            ) from error
