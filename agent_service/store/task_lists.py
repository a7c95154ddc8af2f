"""Which of a tenant's tasks a list has, and in what order."""

import math
from typing import Any

from sqlalchemy import Row, Select, exists, select, tuple_

from agent_service.store.schema import labels, tasks
from workcell._server.paging import bad_page_token
from workcell.agent import v1 as pb

# Times are shown in whole microseconds, and a task must match the one that it was shown with.
_ROUNDING_SECONDS = 0.5e-6


def matching(tenant: str, request: pb.ListTasksRequest) -> Select[Any]:
    query = select(tasks).where(tasks.c.tenant == tenant, ~tasks.c.deleted)
    if request.status:
        query = query.where(tasks.c.status == request.status)
    if request.HasField("min_status_time"):
        earliest = request.min_status_time.seconds + request.min_status_time.nanos / 1e9
        query = query.where(tasks.c.status_at >= earliest - _ROUNDING_SECONDS)
    for name, value in request.labels.items():
        query = query.where(
            exists().where(
                labels.c.task_id == tasks.c.id, labels.c.name == name, labels.c.value == value
            )
        )
    return query


def from_page_token(tenant: str, request: pb.ListTasksRequest) -> Select[Any]:
    query, token = matching(tenant, request), request.page_token
    if not request.order_by_status_time:
        return (query.where(tasks.c.id < token) if token else query).order_by(tasks.c.id.desc())
    if token:
        query = query.where(tuple_(tasks.c.status_at, tasks.c.id) < _position(token))
    return query.order_by(tasks.c.status_at.desc(), tasks.c.id.desc())


def page_token_after(row: Row[Any], request: pb.ListTasksRequest) -> str:
    return f"{row.status_at!r}-{row.id}" if request.order_by_status_time else str(row.id)


def _position(token: str) -> tuple[float, str]:
    moment, _, task_id = token.partition("-")
    try:
        if task_id and math.isfinite(float(moment)):
            return float(moment), task_id
    except ValueError:
        pass
    raise bad_page_token()
