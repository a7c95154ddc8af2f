"""The sandbox service's RPCs at the agent service's address. Each is passed on for its tenant.

No call is repeated here: only its caller knows what it has received, and whether it gave an id.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor

from agent_service.workspace.sandbox_locator import LISTS, relayed_error
from agent_service.workspace.sandbox_services import SandboxClients
from workcell._server.auth import Caller
from workcell.errors import InvalidArgumentError, UnavailableError
from workcell.sandbox import v1 as pb
from workcell.sandbox.v1 import sandbox_pb2


class SandboxRelay:
    service = sandbox_pb2.DESCRIPTOR.services_by_name["SandboxService"]

    def __init__(self, sandboxes: SandboxClients) -> None:
        self._sandboxes = sandboxes
        self._locator = sandboxes.locator

    def handler(self, method: MethodDescriptor) -> Any:
        if method.name in LISTS:
            return partial(self._locator.merged_list, method.name)
        return partial(self.stream if method.server_streaming else self.unary, method.name)

    async def unary(self, method: str, request: Any, caller: Caller) -> Any:
        async with self._calling(method, request, caller) as call:
            reply = await call
        if caller.scope and isinstance(reply, pb.GetSandboxResponse):
            _hide_settings(reply.sandbox)
        return reply

    async def stream(self, method: str, request: Any, caller: Caller) -> AsyncGenerator[Any, None]:
        async with self._calling(method, request, caller) as call:
            async for reply in call:
                yield reply

    @asynccontextmanager
    async def _calling(self, method: str, request: Any, caller: Caller) -> AsyncIterator[Any]:
        rest = aiter(request) if isinstance(request, AsyncIterable) else None
        if (first := await anext(rest, None) if rest else request) is None:
            raise InvalidArgumentError("MISSING_FIELD", "Send at least one message.")
        address = await self._locator.address_for(caller.tenant, first)
        service = self._sandboxes.service(caller.tenant, address)
        start = partial(getattr(service.link.stub, method), metadata=service.metadata)
        call = start() if rest else start(first)
        sending = asyncio.create_task(_send(call, first, rest)) if rest else None
        try:
            yield call
        except grpc.aio.AioRpcError as failure:
            if isinstance(error := relayed_error(failure), UnavailableError):
                self._locator.forget(caller.tenant, first)
            raise error from None
        except asyncio.CancelledError:
            if sending and sending.done() and (cause := sending.result()):
                raise cause from None
            raise
        finally:
            call.cancel()
            if sending:
                sending.cancel()


async def _send(call: Any, first: Any, rest: AsyncIterator[Any]) -> Exception | None:
    """If the caller's stream fails, cancels the call, so that half a file is never kept."""
    try:
        # A refusal that crosses a write fails that write, and the call's own end has the reason.
        with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
            await call.write(first)
            async for request in rest:
                await call.write(request)
            await call.done_writing()
    except Exception as error:
        call.cancel()
        return error
    return None


def _hide_settings(sandbox: pb.Sandbox) -> None:
    """What the tenant configured may be private, even where it doesn't look like a secret."""
    spec = sandbox.spec
    spec.CopyFrom(pb.SandboxSpec(workdir=spec.workdir, limits=spec.limits, ttl=spec.ttl))
    sandbox.ClearField("request_id")
