"""The RPCs for sandboxes and their commands."""

import asyncio
import signal
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import aclosing

from sandbox_service import messages
from sandbox_service.api import commands, files
from sandbox_service.drivers.base import await_engine
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.labels import check_labels, has_labels
from sandbox_service.lifecycle.listed import ListedSandbox
from sandbox_service.lifecycle.registry import SandboxRegistry
from sandbox_service.settings import SandboxSettings
from workcell._server.auth import Caller
from workcell._server.filters import chosen_tenant, query_words, time_range
from workcell._server.paging import Page
from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as pb

DEFAULT_PAGE_SIZE = 100
MAX_SIGNAL = 64
MAX_PORT = 65535


class SandboxApi:
    def __init__(self, registry: SandboxRegistry, settings: SandboxSettings) -> None:
        self._registry = registry
        self._settings = settings

    async def create_sandbox(
        self, request: pb.CreateSandboxRequest, caller: Caller
    ) -> pb.CreateSandboxResponse:
        commands.check_id("request_id", request.request_id)
        listed = await self._registry.create(request.spec, request.request_id, caller)
        return pb.CreateSandboxResponse(sandbox=_describe(listed))

    async def get_sandbox(
        self, request: pb.GetSandboxRequest, caller: Caller
    ) -> pb.GetSandboxResponse:
        asked = specs.seconds(request.keep_alive)
        keep_alive = specs.bounded("keep_alive", asked, 0, self._settings, "max_ttl_seconds")
        if request.peek and (request.epoch or keep_alive):
            message = "peek changes nothing, so it takes no epoch or keep_alive."
            raise InvalidArgumentError("BAD_FIELD", message)
        listed = await self._registry.find_listed(request.sandbox_id, caller)
        if not request.peek:
            await listed.touch(request.epoch, keep_alive)
        return pb.GetSandboxResponse(sandbox=_describe(listed))

    async def list_sandboxes(
        self, request: pb.ListSandboxesRequest, caller: Caller
    ) -> pb.ListSandboxesResponse:
        page: Page[pb.Sandbox] = Page(request, DEFAULT_PAGE_SIZE, reason="BAD_PAGE_SIZE")
        tenant, is_wanted = chosen_tenant(request, caller), _filter_of(request)
        for listed in await self._registry.owned_by(tenant):
            is_due = listed.id > request.page_token and is_wanted(listed)
            if is_due and not page.add(_describe(listed), listed.id):
                break
        return pb.ListSandboxesResponse(sandboxes=page.items, next_page_token=page.next_token)

    async def delete_sandbox(
        self, request: pb.DeleteSandboxRequest, caller: Caller
    ) -> pb.DeleteSandboxResponse:
        listed = await self._registry.find_listed(request.sandbox_id, caller)
        await await_engine(await listed.delete(request.epoch))
        return pb.DeleteSandboxResponse()

    async def pause_sandbox(
        self, request: pb.PauseSandboxRequest, caller: Caller
    ) -> pb.PauseSandboxResponse:
        listed = await self._registry.find_listed(request.sandbox_id, caller)
        # Tasks, so that a caller who hangs up leaves nothing half done.
        await asyncio.shield(self._registry.tasks.spawn(listed.pause(request.epoch)))
        return pb.PauseSandboxResponse(sandbox=_describe(listed))

    async def resume_sandbox(
        self, request: pb.ResumeSandboxRequest, caller: Caller
    ) -> pb.ResumeSandboxResponse:
        listed = await self._registry.find_listed(request.sandbox_id, caller)
        await asyncio.shield(self._registry.tasks.spawn(listed.resume(request.epoch)))
        return pb.ResumeSandboxResponse(sandbox=_describe(listed))

    async def exec(self, request: pb.ExecRequest, caller: Caller) -> AsyncIterator[pb.ExecResponse]:
        call = commands.guest_request(request, self._settings)
        is_throwaway = request.WhichOneof("target") != "sandbox_id"
        if is_throwaway:
            lease = await self._registry.create_throwaway(request.spec, caller)
        else:
            lease = await self._registry.find(request.sandbox_id, caller)
        try:
            for path, content in sorted(request.files.items()):
                await files.seed(lease.sandbox, path, content)
            async with aclosing(commands.run(lease, request, call, self._settings)) as replies:
                async for reply in replies:
                    yield reply
        finally:
            if is_throwaway:
                lease.sandbox.end()

    async def write_stdin(
        self, request: pb.WriteStdinRequest, caller: Caller
    ) -> pb.WriteStdinResponse:
        sandbox = await self._registry.get(request.sandbox_id, caller)
        call = messages.WriteStdin(op="write_stdin", id=request.exec_id, close=request.close)
        if request.operation_id:
            commands.check_id("operation_id", request.operation_id)
            sandbox.require_version(3, "WriteStdin's operation_id")
            call["operation_id"], call["offset"] = request.operation_id, request.offset
        with sandbox.call(call) as stream, stream.feeding(commands.once(request.data)):
            await stream.finish(dict)
        return pb.WriteStdinResponse()

    async def signal(self, request: pb.SignalRequest, caller: Caller) -> pb.SignalResponse:
        if not 0 <= request.signal <= MAX_SIGNAL:
            raise InvalidArgumentError("BAD_SIGNAL", f"signal is a number from 1 to {MAX_SIGNAL}.")
        sandbox = await self._registry.get(request.sandbox_id, caller)
        number = request.signal or signal.SIGTERM
        call = messages.Signal(op="signal", id=request.exec_id, signal=number, epoch=request.epoch)
        await sandbox.ask(call, dict)
        return pb.SignalResponse()

    async def resize_terminal(
        self, request: pb.ResizeTerminalRequest, caller: Caller
    ) -> pb.ResizeTerminalResponse:
        size = commands.terminal_size(request.size)
        sandbox = await self._registry.get(request.sandbox_id, caller)
        await sandbox.ask({"op": "resize", "id": request.exec_id, "size": size}, dict)
        return pb.ResizeTerminalResponse()

    async def forward_port(
        self, requests: AsyncIterable[pb.ForwardPortRequest], caller: Caller
    ) -> AsyncIterator[pb.ForwardPortResponse]:
        rest = aiter(requests)
        first = await anext(rest, pb.ForwardPortRequest())
        if not 0 < first.port <= MAX_PORT:
            raise InvalidArgumentError(
                "BAD_PORT", f"The first message needs a port, 1 to {MAX_PORT}."
            )
        sandbox = await self._registry.get(first.sandbox_id, caller)
        sent = files.data_of(first, rest)
        with sandbox.call({"op": "connect", "port": first.port}) as stream, stream.feeding(sent):
            await stream.read()
            while data := (await stream.read())[1]:
                yield pb.ForwardPortResponse(data=data)


def _state_of(listed: ListedSandbox) -> pb.SandboxState.ValueType:
    return pb.SANDBOX_STATE_RUNNING if listed.is_running else pb.SANDBOX_STATE_PAUSED


def _filter_of(request: pb.ListSandboxesRequest) -> Callable[[ListedSandbox], bool]:
    check_labels(request.labels)
    start, end = time_range(request)
    words = [word.lower() for word in query_words(request.query)]

    def is_wanted(listed: ListedSandbox) -> bool:
        return (
            request.state in (pb.SANDBOX_STATE_UNSPECIFIED, _state_of(listed))
            and has_labels(listed.claim.spec.labels, request.labels)
            and start <= listed.record.create_time < end
            and all(word in _searched_text(listed) for word in words)
        )

    return is_wanted


def _searched_text(listed: ListedSandbox) -> str:
    spec = listed.claim.spec
    labels = (f"{name}={value}" for name, value in spec.labels.items())
    return " ".join([listed.id, listed.claim.request_id, spec.image, *labels]).lower()


def _describe(listed: ListedSandbox) -> pb.Sandbox:
    claim, image = listed.claim, listed.record.image
    described = pb.Sandbox(
        id=listed.id,
        tenant=claim.tenant,
        spec=claim.spec,
        request_id=claim.request_id,
        state=_state_of(listed),
        image_id=image.info.id if image else "",
    )
    specs.mask_secrets(described.spec)
    described.create_time.FromNanoseconds(int(listed.record.create_time * 1e9))
    described.expire_time.FromNanoseconds(int(listed.expire_time * 1e9))
    return described
