"""Finds the sandbox service that a request is for. A cluster has several.

The services themselves are asked, so no record of a sandbox's place can be lost or left over.
Only where a request to create one went is recorded, since a silent service can't be asked.
"""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

from agent_service.workspace.placement import Placement
from agent_service.workspace.reserved import (
    has_reserved_label,
    is_tasks_request,
    reserved,
    reserved_checkpoint,
    task_of_request,
)
from agent_service.workspace.sandbox_connection import SandboxService, SidecarSilentError
from workcell._common.retries import is_outage
from workcell._server.auth import OPERATOR_TENANT, Caller
from workcell._server.paging import Page
from workcell.errors import (
    NotFoundError,
    UnauthenticatedError,
    UnavailableError,
    WorkcellError,
    from_rpc_error,
)
from workcell.sandbox import v1 as pb

MAX_REMEMBERED = 10_000
DEFAULT_PAGE_SIZE = 100
WALKED_PAGE_SIZE = 1000

# Each list's field, and the text by which its items are sorted, which is also its page token.
LISTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "ListSandboxes": ("sandboxes", lambda sandbox: sandbox.id),
    "ListCheckpoints": (
        "checkpoints",
        lambda each: f"{2**63 - each.create_time.ToNanoseconds():019}{each.id}",  # newest first
    ),
    "ListSandboxUsage": (
        "hours",
        lambda each: f"{each.start_time.seconds:012} {each.tenant} {each.meter_id}",
    ),
}


def relayed_error(failure: grpc.aio.AioRpcError) -> WorkcellError:
    """A refused token is this service's own, and so is not the caller's fault."""
    error = from_rpc_error(failure)
    is_from_grpc = error.reason == failure.code().name
    if isinstance(error, UnauthenticatedError) or (is_from_grpc and is_outage(error)):
        return _out_of_reach()
    return error


def _out_of_reach() -> UnavailableError:
    return UnavailableError(
        "SANDBOX_UNAVAILABLE",
        "The sandbox service is out of reach, and the call may or may not have taken effect. "
        "Try again once that service is back.",
    )


class _Place(NamedTuple):
    address: str
    is_reserved: bool


class SandboxLocator:
    def __init__(self, placement: Placement, service: Callable[[str, str], SandboxService]) -> None:
        """`service` takes a tenant and an address."""
        self._placement = placement
        self._addresses = placement.addresses
        self._service = service
        self._places: dict[tuple[str, str], _Place] = {}

    async def address_for(self, tenant: str, request: Any) -> str:
        """For a caller's request, which is refused if it reaches for what is reserved for tasks.

        If no service has what the request names, any one of them can say so.
        """
        _check_names(request)
        if place := await self._place_of(tenant, request):
            names_sandbox = getattr(request, "sandbox_id", "")
            if place.is_reserved and names_sandbox:
                raise reserved("That sandbox", "To end it, cancel or delete its task")
            if place.is_reserved and hasattr(request, "spec"):
                raise reserved_checkpoint()
            return place.address
        addresses, own = await self._addresses(), self._placement.own_address
        if own and isinstance(request, pb.CreateSandboxRequest):
            return await self._choose(tenant, request, addresses)
        return own if own in addresses else addresses[0]

    async def holder_of(self, tenant: str, request: Any) -> str | None:
        """The address of the service that has what a task's own request names."""
        place = await self._place_of(tenant, request)
        return place.address if place else None

    async def _place_of(self, tenant: str, request: Any) -> _Place | None:
        key = (tenant, _named_id(request))
        if not key[1] or key in self._places:
            return self._places.get(key)
        if place := await self._find(tenant, request, await self._addresses()):
            if len(self._places) >= MAX_REMEMBERED:
                del self._places[next(iter(self._places))]
            self._places[key] = place
        return place

    def forget(self, tenant: str, request: Any) -> None:
        self._places.pop((tenant, _named_id(request)), None)

    async def merged_list(self, method: str, request: Any, caller: Caller) -> Any:
        field, key = LISTS[method]
        page: Page[Any] = Page(request, DEFAULT_PAGE_SIZE, reason="BAD_PAGE_SIZE")
        addresses = await self._addresses()
        walks = (self._share(caller.tenant, address, method, request) for address in addresses)
        for item in sorted(
            (item for each in await asyncio.gather(*walks) for item in each), key=key
        ):
            if isinstance(item, pb.Sandbox) and is_tasks_request(item.request_id):
                if not request.include_tasks:
                    continue
                _show_as_tasks(item)
            if key(item) > request.page_token and not page.add(item, key(item)):
                break
        return getattr(pb, f"{method}Response")(
            **{field: page.items}, next_page_token=page.next_token
        )

    async def _share(self, tenant: str, address: str, method: str, request: Any) -> list[Any]:
        """A silent service fails the list, or its sandboxes would seem to have ended.

        One that is draining is left out instead, since its silence is how a scale-down ends.
        """
        try:
            return await self._walk(tenant, address, method, request)
        except UnavailableError as error:
            is_draining = not self._placement.takes_new_sandboxes(address)
            if is_draining and error.reason == "SANDBOX_UNAVAILABLE":
                return []
            raise

    async def _find(self, tenant: str, request: Any, addresses: list[str]) -> _Place | None:
        async def holder(address: str) -> _Place:
            if sandbox_id := getattr(request, "sandbox_id", ""):
                look = pb.GetSandboxRequest(sandbox_id=sandbox_id, peek=True)
                sandbox = (await self._ask(tenant, address, "GetSandbox", look)).sandbox
                return _Place(address, is_tasks_request(sandbox.request_id))
            get = pb.GetCheckpointRequest(checkpoint_id=_named_id(request))
            checkpoint = (await self._ask(tenant, address, "GetCheckpoint", get)).checkpoint
            return _Place(address, has_reserved_label(checkpoint.labels))

        searches = [asyncio.create_task(holder(address)) for address in addresses]
        failure = None
        try:
            for search in asyncio.as_completed(searches):
                try:
                    return await search
                except NotFoundError:
                    pass
                except WorkcellError as error:
                    failure = error
        finally:
            for each in searches:
                each.cancel()
            await asyncio.gather(*searches, return_exceptions=True)
        if failure:
            raise failure
        return None

    async def _choose(self, tenant: str, request: Any, addresses: list[str]) -> str:
        """A repeated request goes where its first attempt went, and nowhere else."""
        everything = pb.ListSandboxesRequest()
        walks = (self._walk(tenant, address, "ListSandboxes", everything) for address in addresses)
        found = zip(addresses, await asyncio.gather(*walks, return_exceptions=True), strict=True)
        answers = {address: each for address, each in found if isinstance(each, list)}
        if not (candidates := [*filter(self._placement.takes_new_sandboxes, answers)]):
            raise _out_of_reach()
        chosen = secrets.choice(candidates)
        if not request.request_id:
            return chosen
        for address, sandboxes in answers.items():
            if any(sandbox.request_id == request.request_id for sandbox in sandboxes):
                return address
        chosen = await self._placement.choose_once(tenant, request.request_id, chosen)
        if chosen not in answers:
            raise UnavailableError(
                "SANDBOX_UNAVAILABLE",
                "This request_id went to a sandbox service that is now out of reach. Try again "
                "once that is back, or use a new request_id for another sandbox.",
            )
        return chosen

    async def metered_hours(self, address: str, since: int) -> list[pb.SandboxUsage]:
        """Every tenant's sandbox time at one service."""
        asked = pb.ListSandboxUsageRequest(all_tenants=True)
        asked.start_time.FromSeconds(since)
        return await self._walk(OPERATOR_TENANT, address, "ListSandboxUsage", asked)

    async def _walk(self, tenant: str, address: str, method: str, filters: Any) -> list[Any]:
        request, items = type(filters)(), []
        request.CopyFrom(filters)
        request.page_size, request.page_token = WALKED_PAGE_SIZE, ""
        while True:
            page = await self._ask(tenant, address, method, request)
            items += getattr(page, LISTS[method][0])
            if not page.next_page_token:
                return items
            request.page_token = page.next_page_token

    async def _ask(self, tenant: str, address: str, method: str, request: Any) -> Any:
        service = self._service(tenant, address)
        try:
            async with service.link.watched(patient=False):
                return await getattr(service.link.stub, method)(request, metadata=service.metadata)
        except grpc.aio.AioRpcError as failure:
            raise relayed_error(failure) from None
        except SidecarSilentError:
            raise _out_of_reach() from None


def _show_as_tasks(sandbox: pb.Sandbox) -> None:
    """The rest of its spec comes from the task's request, which no call gives back."""
    sandbox.task_id, sandbox.request_id = task_of_request(sandbox.request_id), ""
    spec = sandbox.spec
    spec.CopyFrom(
        pb.SandboxSpec(image=spec.image, workdir=spec.workdir, limits=spec.limits, ttl=spec.ttl)
    )


def _check_names(request: Any) -> None:
    """Or a task would take the caller's sandbox or checkpoint for its own."""
    if isinstance(request, pb.CreateSandboxRequest) and is_tasks_request(request.request_id):
        raise reserved("A request_id that starts with a task's id", "Put a word before it")
    if isinstance(request, pb.CreateCheckpointRequest) and has_reserved_label(request.labels):
        raise reserved("A label that starts with `workcell.` or `workcell/`", "Rename it")


def _named_id(request: Any) -> str:
    """The sandbox or the checkpoint that ties a request to one service."""
    holder = getattr(request, "spec", request)
    return str(getattr(request, "sandbox_id", "") or getattr(holder, "checkpoint_id", ""))
