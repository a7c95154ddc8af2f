"""Authenticates, limits and audits every call, whichever front end it came through.

Each RPC is a method of one of the API objects, named in snake case, that takes `(request, caller)`.
A streamed request is an async iterator, and a streamed reply an async generator. It raises
`WorkcellError`s.
"""

import asyncio
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import (
    AbstractContextManager,
    ExitStack,
    aclosing,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import structlog
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from pydantic.alias_generators import to_snake

from workcell._common.tracing import mark_failed, span, trace_headers
from workcell._server import auth
from workcell._server.audit import AuditLog
from workcell._server.health import Health
from workcell._server.logs import log
from workcell._server.masking import Masker
from workcell._server.metrics import CALLS, LIMIT_HITS, reason_label
from workcell._server.request_size import parse_message
from workcell._server.throttle import Throttle
from workcell._server.tokens import TokenFile
from workcell.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    ResourceExhaustedError,
    WorkcellError,
)
from workcell.settings import Settings

Headers = Mapping[str, str]
"""gRPC's metadata or HTTP's headers, with names in lower case."""

PEER = ":peer"
"""A front end puts the caller's address under this name, which no header can have."""

# For one request to come whole, with the wait behind its tenant's others.
RECEIVE_SECONDS = 600

# The codes that OpenTelemetry counts as a server's own failures.
_SERVER_ERRORS = ("INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED")


@dataclass(frozen=True)
class RawRequest:
    """A call's messages in binary form. They are read only once the caller has been admitted."""

    read: Callable[[], Awaitable[bytes | None]]
    """Gives None after the last."""


class Relay(Protocol):
    """Serves another service's RPCs by passing them on."""

    service: ServiceDescriptor

    def handler(self, method: MethodDescriptor) -> Any: ...


@dataclass
class _Call:
    method: str
    headers: Headers
    caller: auth.Caller | None = None
    ids: dict[str, str] = field(default_factory=dict)
    token: auth.RevocationWatch = field(default_factory=auth.RevocationWatch)
    started: float = field(default_factory=time.monotonic)


class Gateway:
    def __init__(
        self,
        service: ServiceDescriptor,
        apis: Sequence[object],
        operator_token: str,
        settings: Settings,
        health: Health | None = None,
        *,
        authenticator: auth.Authenticator | None = None,
        relay: Relay | None = None,
    ) -> None:
        self.services = [service, relay.service] if relay else [service]
        self._described = {m.name: m for each in self.services for m in each.methods}
        self.health = health or Health()
        self._methods = {m.name: _handler(apis, to_snake(m.name)) for m in service.methods}
        if relay:
            self._methods |= {m.name: relay.handler(m) for m in relay.service.methods}
        self._authenticator = authenticator or auth.Authenticator(
            operator_token, TokenFile(settings.token_list_path())
        )
        self._throttle = Throttle(settings.limits_of)
        # Counted apart, or a browser could use up the calls that its tenant needs to stop it.
        self._scoped_throttle = Throttle(settings.limits_of)
        folder = settings.audit_dir or settings.data_dir / "audit"
        masker = Masker([operator_token, *settings.secret_values()])
        path = folder / f"{to_snake(service.name)}.jsonl"
        self._audit = AuditLog(path, masker, settings.disk_reserve_bytes)

    async def identify(self, headers: Headers, *, scoped: bool = False) -> auth.Caller:
        """For a front end that needs the caller before it reads a body, or calls no RPC.

        It refuses a scoped token, unless `scoped` says that RPCs will check the scope.
        """
        call = _Call("", headers)
        try:
            caller = await self._identify(call)
            if caller.scope and not scoped:
                raise caller.scope.refusal("this route")
            return caller
        except WorkcellError as error:
            self._ended(call, error.code.name, error.reason)
            raise

    @asynccontextmanager
    async def receiving(self, caller: auth.Caller) -> AsyncIterator[None]:
        """Surrounds the reading and checking of a request."""
        throttle = self._throttle_of(caller)
        slot = throttle.receiving[caller.tenant] if throttle else nullcontext()
        try:
            async with asyncio.timeout(RECEIVE_SECONDS), slot:
                yield
        except TimeoutError:
            raise DeadlineExceededError(
                "BODY_STALLED",
                f"The request had not come after {RECEIVE_SECONDS} s. Send it again.",
            ) from None

    def reserve_memory(self, caller: auth.Caller, size: int) -> AbstractContextManager[None]:
        """Surrounds the time for which a request is in memory."""
        throttle = self._throttle_of(caller)
        return throttle.reserve_memory(caller.tenant, size) if throttle else nullcontext()

    def _throttle_of(self, caller: auth.Caller) -> Throttle | None:
        if caller.has_operator_token:
            return None
        return self._scoped_throttle if caller.scope else self._throttle

    async def call(self, method: str, request: Any, headers: Headers) -> Any:
        """Of a streamed reply it gives the first message, which is enough to start a task."""
        with self._observed(call := _Call(method, headers)), ExitStack() as held:
            start = await self._admit(call, request, held)
            is_stream = self._described[method].server_streaming
            reply = await call.token.step(partial(_first, start) if is_stream else start)
            call.ids |= self._audit.ids_in(reply)
            return reply

    async def stream(
        self, method: str, request: Any, headers: Headers
    ) -> AsyncGenerator[Any, None]:
        """Read it in one task, and close it there."""
        with self._observed(call := _Call(method, headers)), ExitStack() as held:
            start = await self._admit(call, request, held)
            async with aclosing(start()) as replies:
                next_reply, is_first = partial(anext, replies, None), True
                while (reply := await call.token.step(next_reply)) is not None:
                    if is_first:  # a stream may outlive the process, and so never be seen to end
                        call.ids |= self._audit.ids_in(reply)
                        self._record(call, code="OPEN")
                        is_first = False
                    yield reply

    async def _admit(self, call: _Call, request: Any, held: ExitStack) -> Callable[[], Any]:
        """Gives the function that starts the call's work. Close `held` when the call ends."""
        method, headers = call.method, call.headers
        caller = await self._identify(call)
        held.enter_context(structlog.contextvars.bound_contextvars(tenant=caller.tenant))
        if throttle := self._throttle_of(caller):
            held.enter_context(throttle.call(caller.tenant))
        if throttle or auth.SESSION in headers:
            call.token.start(partial(self._authenticator.identify, headers))
            held.callback(call.token.stop)
        if caller.scope:
            caller.scope.check_method(method)
        if isinstance(request, RawRequest):
            request = await call.token.step(partial(self._read, method, request, caller, held))
        if isinstance(request, Message):
            call.ids |= self._audit.ids_in(request)
            if caller.scope:
                caller.scope.check_request(method, request)
        else:
            request = self._collecting_ids(request, call)
            if caller.scope:
                request = caller.scope.checked(method, request)
        if caller.has_operator_token and (task_id := headers.get(auth.TASK_HEADER)):
            call.ids["task_id"] = self._audit.masked(task_id)
        if task_id := call.ids.get("task_id"):
            held.enter_context(structlog.contextvars.bound_contextvars(task_id=task_id))
        return partial(self._methods[method], request, caller)

    async def _read(
        self, method: str, raw: RawRequest, caller: auth.Caller, held: ExitStack
    ) -> Any:
        described = self._described[method]
        kind = GetMessageClass(described.input_type)
        if described.client_streaming:
            return self._read_each(kind, raw, caller, held.enter_context(ExitStack()))
        async with self.receiving(caller):
            if (data := await raw.read()) is None:
                raise InvalidArgumentError("CUT_OFF", "The call ended before its request came.")
            held.enter_context(self.reserve_memory(caller, len(data)))
            return await self._parse(kind, data, caller)

    async def _read_each(
        self, kind: type[Message], raw: RawRequest, caller: auth.Caller, reserved: ExitStack
    ) -> AsyncIterator[Message]:
        while (data := await raw.read()) is not None:
            reserved.close()
            reserved.enter_context(self.reserve_memory(caller, len(data)))
            yield await self._parse(kind, data, caller)

    async def _parse(self, kind: type[Message], data: bytes, caller: auth.Caller) -> Message:
        if throttle := self._throttle_of(caller):
            await throttle.pace(caller.tenant, len(data))
        return await parse_message(kind, data)

    async def _identify(self, call: _Call) -> auth.Caller:
        # In two steps, so that the record of a refusal names the token.
        call.caller = await self._authenticator.identify(call.headers)
        call.caller = auth.effective_caller(call.caller, call.headers)
        return call.caller

    async def _collecting_ids(self, requests: Any, call: _Call) -> AsyncIterator[Message]:
        async for request in requests:
            call.ids = self._audit.ids_in(request) | call.ids
            yield request

    @contextmanager
    def _observed(self, call: _Call) -> Iterator[None]:
        """It also logs a fault of ours, and keeps the details from the caller."""
        name = f"{self._described[call.method].containing_service.full_name}/{call.method}"
        attributes = {"rpc.system.name": "grpc", "rpc.method": name}
        code, reason = "CANCELLED", ""
        with span(name, attributes, "SERVER", parent=call.headers) as traced:
            try:
                yield
                code = "OK"
            except WorkcellError as error:
                code, reason = error.code.name, error.reason
                if isinstance(error, ResourceExhaustedError) or reason.endswith("TOO_LARGE"):
                    LIMIT_HITS.labels(reason_label(reason)).inc()
                raise
            except Exception as error:
                log.exception("call_failed", method=call.method, **call.ids)
                code, reason = "INTERNAL", "SERVICE_FAULT"
                raise WorkcellError(reason, "The service failed; its log has the cause.") from error
            finally:
                self._ended(call, code, reason)
                if traced:
                    about = call.ids | ({"tenant": call.caller.tenant} if call.caller else {})
                    traced.set_attributes({f"workcell.{k}": v for k, v in about.items()})
                    traced.set_attribute("rpc.status_code", code)
                    if code in _SERVER_ERRORS:
                        mark_failed(traced, reason)

    def _ended(self, call: _Call, code: str, reason: str) -> None:
        CALLS.labels(call.method, code).inc()
        seconds = round(time.monotonic() - call.started, 4)
        self._record(call, code=code, reason=reason, seconds=seconds)

    def _record(self, call: _Call, **outcome: object) -> None:
        caller = call.caller
        self._audit.write(
            call.ids,
            token=caller and (caller.token_name or auth.OPERATOR_TENANT),
            tenant=caller and caller.tenant,
            **({"scope": str(caller.scope)} if caller and caller.scope else {}),
            peer=call.headers.get(PEER),
            method=call.method,
            **outcome,
        )


def _handler(apis: Sequence[object], name: str) -> Any:
    [handler] = [getattr(api, name) for api in apis if hasattr(api, name)]
    return handler


async def _first(start: Callable[[], AsyncGenerator[Any, None]]) -> Any:
    async with aclosing(start()) as replies:
        return await anext(replies)


def propagated_headers() -> list[tuple[str, str]]:
    """The headers that let the next service's logs and spans name the present task and trace."""
    task_id = structlog.contextvars.get_contextvars().get("task_id")
    return [*trace_headers().items(), *([(auth.TASK_HEADER, task_id)] if task_id else [])]
