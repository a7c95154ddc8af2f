"""The RPC that adds up what tenants have used."""

import base64
import json
from contextlib import suppress

from agent_service.request_rules import require
from agent_service.store.usage import GROUPS, Position, UsageLedger, UsageQuery
from agent_service.workspace.sandbox_time import SandboxTimeCollector
from workcell._server.auth import Caller
from workcell._server.filters import chosen_tenant, time_range
from workcell._server.paging import Page, bad_page_token
from workcell.agent import v1 as pb

MAX_PAGE_SIZE = 5000
MAX_TOKEN_CHARS = 4000
MAX_DAY = 2**31


class UsageApi:
    def __init__(self, ledger: UsageLedger, sandbox_time: SandboxTimeCollector) -> None:
        self._ledger = ledger
        self._sandbox_time = sandbox_time

    async def get_usage(self, request: pb.GetUsageRequest, caller: Caller) -> pb.GetUsageResponse:
        page: Page[pb.UsageRow] = Page(request, MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        query = _query_of(request, caller)
        after = _position(request.page_token, query) if request.page_token else []
        if not after:
            await self._sandbox_time.catch_up()
        total, rows = await self._ledger.report(query, after, page.limit)
        for row, position in rows:
            if not page.add(row, base64.urlsafe_b64encode(json.dumps(position).encode()).decode()):
                break
        return pb.GetUsageResponse(rows=page.items, next_page_token=page.next_token, total=total)


def _query_of(request: pb.GetUsageRequest, caller: Caller) -> UsageQuery:
    groups = list(dict.fromkeys(request.group_by))
    for name in groups:
        require(name in GROUPS, f"group_by takes {', '.join(GROUPS)}, and not {name[:80]!r}.")
    tenant = chosen_tenant(request, caller)
    if caller.is_operator and "tenant" in groups and not request.tenant:
        tenant = None
    return UsageQuery(tenant, *time_range(request), groups)


def _position(token: str, query: UsageQuery) -> Position:
    def fits(group: str, value: object) -> bool:
        if group == "day":
            return type(value) is int and abs(value) < MAX_DAY
        return isinstance(value, str) and b"\0" not in value.encode()

    with suppress(ValueError, RecursionError):
        position = json.loads(base64.urlsafe_b64decode(token[:MAX_TOKEN_CHARS]))
        is_whole = isinstance(position, list) and len(position) == len(query.groups) > 0
        if is_whole and all(map(fits, query.groups, position)):
            return list(position)
    raise bad_page_token()
