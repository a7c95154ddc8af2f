"""What was used in a period: totals, a chart by day, tables, and the CSV."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from operator import attrgetter

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agent_service.frontends.console import formats
from agent_service.frontends.console.overview import filters
from agent_service.frontends.console.overview.charts import stacked_bars
from agent_service.frontends.console.pages import ROOT, render
from agent_service.frontends.http.streams import Download
from workcell._common.usage_csv import usage_csv
from workcell._server.offloading import offload
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

PRESET_DAYS = ("30", "7", "90", "365")
MAX_DAYS = 731
MAX_ROWS = 100_000
NO_MODEL = "No model"


@dataclass(frozen=True)
class Metric:
    title: str
    of: Callable[[pb.UsageRow], float]
    text: Callable[[float], str]
    units: Sequence[float] = (1,)
    splits: Sequence[str] = ("tenant", "model")


def _success(row: pb.UsageRow) -> float:
    return 100 * row.succeeded_tasks / row.tasks if row.tasks else 0


METRICS = {
    "cost": Metric("Cost", attrgetter("cost_usd"), formats.usd, (0.0001,)),
    "tasks": Metric("Tasks", attrgetter("tasks"), formats.count),
    "success": Metric("Success", _success, "{:.0f}%".format, (1, 25), ()),
    "tokens": Metric("Tokens", attrgetter("tokens"), formats.compact),
    "time": Metric(
        "Sandbox time", attrgetter("sandbox_seconds"), formats.duration, (1, 60, 3600), ("tenant",)
    ),
}


async def usage(request: Request) -> Response:
    days, sees_all = _days(request), filters.sees_all(request)
    metric = METRICS[filters.choice(request, "metric", METRICS)]
    splits = [each for each in metric.splits if sees_all or each != "tenant"]
    wanted = filters.choice(request, "by", ("tenant", "model"))
    split = [wanted] if wanted in splits else splits[:1]
    rows = await _rows(request, days, "day", *split)

    def series(row: pb.UsageRow) -> str:
        return (getattr(row, split[0]) or NO_MODEL) if split else metric.title

    points = ((date.fromisoformat(row.day), series(row), metric.of(row)) for row in rows)
    [total] = await _rows(request, days)
    return await render(
        request,
        "overview/usage.html",
        days=days,
        presets=sorted(PRESET_DAYS, key=int),
        metrics=METRICS,
        metric=metric,
        splits=splits,
        split=split,
        total=total,
        chart=await offload(stacked_bars, days, points, metric.units, tenant=request.state.tenant),
        by_tenant=await _rows(request, days, "tenant") if sees_all else [],
        by_model=await _rows(request, days, "model"),
        by_day=await _rows(request, days, "day"),
        no_model=NO_MODEL,
        tenants=await filters.tenant_choices(request),
    )


async def as_csv(request: Request) -> Response:
    pages = _pages(request, _days(request), "tenant", "day", "model")

    async def pieces() -> AsyncGenerator[bytes, None]:
        header = ""
        async with aclosing(pages):
            async for rows in pages:
                text = await offload(usage_csv, rows, tenant=request.state.tenant)
                yield text.removeprefix(header).encode()
                header = usage_csv([])

    return Download(pieces(), "text/csv")


def _days(request: Request) -> list[date]:
    last = filters.day(request, "to") or datetime.now(UTC).date()
    length = int(filters.choice(request, "days", PRESET_DAYS))
    if first := filters.day(request, "from"):
        length = (last - first).days + 1
    if not 0 < length <= MAX_DAYS:
        raise InvalidArgumentError(
            "BAD_REQUEST",
            f"Choose from 1 to {MAX_DAYS} days, the first before the last. `workcell usage` takes "
            "any period.",
        )
    return [last - timedelta(days=back) for back in reversed(range(length))]


async def _rows(request: Request, days: list[date], *groups: str) -> list[pb.UsageRow]:
    rows: list[pb.UsageRow] = []
    async with aclosing(_pages(request, days, *groups)) as pages:
        async for page in pages:
            rows += page
            if len(rows) > MAX_ROWS:
                raise InvalidArgumentError(
                    "TOO_LARGE", "That is too much to draw. Choose fewer days, or one tenant."
                )
    return rows


async def _pages(
    request: Request, days: list[date], *groups: str
) -> AsyncGenerator[Sequence[pb.UsageRow], None]:
    asked = pb.GetUsageRequest(group_by=groups, **filters.period(days[0], days[-1]))
    if filters.sees_all(request):
        asked.all_tenants = True
    else:
        asked.tenant = request.state.tenant  # or the operator's own rows would be everybody's
    while True:
        reply = await request.state.calls.call("GetUsage", asked)
        yield reply.rows
        if not reply.next_page_token:
            return
        asked.page_token = reply.next_page_token


ROUTES = [Route(f"{ROOT}/usage", usage), Route(f"{ROOT}/usage.csv", as_csv)]
