"""The filters that both services' lists share: whose things, from which time, with which words."""

import math
import re
from typing import Protocol

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from workcell._server.auth import Caller
from workcell._tenant_limits import TENANT_NAME
from workcell.errors import InvalidArgumentError, PermissionDeniedError

HOUR_SECONDS = 3600
MAX_QUERY_CHARS = 200
MAX_QUERY_WORDS = 8
# Protobuf's own bounds, the years 1 to 9999.
_TIMESTAMP_SECONDS = range(-62_135_596_800, 253_402_300_800)


class TenantFilter(Protocol):
    tenant: str
    all_tenants: bool


def chosen_tenant(request: TenantFilter, caller: Caller) -> str | None:
    """None stands for all. The operator's token, as it acts for a tenant, is only that tenant."""
    if request.tenant and request.all_tenants:
        raise InvalidArgumentError("BAD_REQUEST", "Give tenant or all_tenants, and not both.")
    if not request.all_tenants and request.tenant in ("", caller.tenant):
        return caller.tenant
    if not caller.is_operator:
        raise PermissionDeniedError(
            "OPERATOR_ONLY",
            f"Only the operator may look beyond the tenant {caller.tenant}. Leave out tenant and "
            "all_tenants.",
        )
    if request.tenant and not re.fullmatch(TENANT_NAME, request.tenant):
        raise InvalidArgumentError(
            "BAD_TENANT",
            f"{request.tenant[:80]!r} is not a tenant's name, which has only lower-case letters, "
            "digits, - and _.",
        )
    return request.tenant or None


def time_range(request: Message) -> tuple[float, float]:
    """Its `start_time` and `end_time` in seconds since the Unix epoch, infinite where unset."""
    given = {field.name: value for field, value in request.ListFields()}
    first = _seconds("start_time", given["start_time"]) if "start_time" in given else -math.inf
    last = _seconds("end_time", given["end_time"]) if "end_time" in given else math.inf
    if last < first:
        raise InvalidArgumentError("BAD_REQUEST", "end_time is before start_time. Swap them.")
    return first, last


def query_words(query: str) -> list[str]:
    words = query.split()
    if len(query) > MAX_QUERY_CHARS or len(words) > MAX_QUERY_WORDS:
        raise InvalidArgumentError(
            "TOO_LARGE",
            f"A query has at most {MAX_QUERY_WORDS} words and {MAX_QUERY_CHARS} characters.",
        )
    if "\0" in query:
        raise InvalidArgumentError("BAD_REQUEST", "query holds a NUL character. Remove it.")
    return words


def _seconds(name: str, moment: Timestamp) -> float:
    if moment.seconds not in _TIMESTAMP_SECONDS or not 0 <= moment.nanos < 10**9:
        raise InvalidArgumentError("BAD_REQUEST", f"{name} is not a time in the years 1 to 9999.")
    return moment.seconds + moment.nanos / 1e9
