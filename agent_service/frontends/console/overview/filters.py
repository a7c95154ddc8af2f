"""What a page's query says to show. Every filter is in the URL, so that a view can be shared."""

from collections.abc import Collection
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from starlette.requests import Request

from workcell._server.auth import OPERATOR_TENANT
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

REFRESH_HEADER = "workcell-refresh"
RECENT = timedelta(days=90)
FIRST_YEAR, LAST_YEAR = 1970, 9998


def sees_all(request: Request) -> bool:
    return bool(request.state.caller.is_operator and not request.query_params.get("tenant"))


def choice(request: Request, name: str, choices: Collection[str]) -> str:
    """The first one is the default."""
    given = request.query_params.get(name) or next(iter(choices))
    if given not in choices:
        known = ", ".join(filter(None, choices))
        raise InvalidArgumentError("BAD_REQUEST", f"In the address, {name} is one of: {known}.")
    return given


def day(request: Request, name: str) -> date | None:
    if not (given := request.query_params.get(name)):
        return None
    try:
        if FIRST_YEAR <= (parsed := date.fromisoformat(given)).year <= LAST_YEAR:
            return parsed
    except ValueError:
        pass
    raise InvalidArgumentError("BAD_REQUEST", f"Give `{name}` as a date, such as 2027-01-31.")


def period(first: date | None, last: date | None) -> dict[str, Any]:
    """A request's fields for these days of UTC, both included."""
    if first and last and first > last:
        raise InvalidArgumentError("BAD_REQUEST", "The first day is after the last. Swap them.")
    days = {"start_time": first, "end_time": last and last + timedelta(days=1)}
    return {name: datetime.combine(each, time(), UTC) for name, each in days.items() if each}


def list_fields(request: Request) -> dict[str, Any]:
    """Those that the lists of tasks and of sandboxes share."""
    fields = {"all_tenants": sees_all(request), "query": request.query_params.get("q", "")}
    return fields | period(day(request, "from"), day(request, "to"))


def page_token(request: Request) -> str:
    return request.query_params.get("page", "")


async def tenant_choices(request: Request) -> list[str]:
    """For the operator's filter: those who have used anything lately, or have work under way."""
    if not request.state.caller.is_operator or REFRESH_HEADER in request.headers:
        return []
    calls, since = request.state.own_calls, (datetime.now(UTC) - RECENT).date()
    used = pb.GetUsageRequest(group_by=["tenant"], all_tenants=True, **period(since, None))
    rows = [
        *(await calls.call("GetUsage", used)).rows,
        *(await calls.call("GetStatus", pb.GetStatusRequest())).tenants,
    ]
    return sorted({OPERATOR_TENANT, request.state.tenant, *(row.tenant for row in rows)})
