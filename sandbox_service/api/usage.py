"""The RPC that reports sandbox time."""

import re

from sandbox_service.lifecycle.registry import SandboxRegistry
from workcell._server.auth import Caller
from workcell._server.filters import HOUR_SECONDS, chosen_tenant, time_range
from workcell._server.paging import Page, bad_page_token
from workcell.sandbox import v1 as pb

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 5000


class UsageApi:
    def __init__(self, registry: SandboxRegistry) -> None:
        self._registry = registry

    async def list_sandbox_usage(
        self, request: pb.ListSandboxUsageRequest, caller: Caller
    ) -> pb.ListSandboxUsageResponse:
        tenant = chosen_tenant(request, caller)
        page: Page[pb.SandboxUsage] = Page(
            request, DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE, reason="BAD_PAGE_SIZE"
        )
        after = (int(max(time_range(request)[0], 0) // HOUR_SECONDS), "")
        if request.page_token:
            if not (token := re.fullmatch(r"([0-9]{1,9}) ([\w-]+)", request.page_token)):
                raise bad_page_token()
            after = (int(token[1]), token[2])
        await self._registry.await_adoptions()  # each adds the time for which no service ran
        for each in await self._registry.meter.hours(tenant, after, page.limit):
            usage = pb.SandboxUsage(
                tenant=each.tenant, seconds=each.seconds, meter_id=each.meter_id
            )
            usage.start_time.FromSeconds(each.hour * HOUR_SECONDS)
            if not page.add(usage, f"{each.hour} {each.tenant}"):
                break
        return pb.ListSandboxUsageResponse(hours=page.items, next_page_token=page.next_token)
