"""Lets the operator's commands reach tenants' things, and say so when a list leaves them out."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from workcell._client.connection import Connection
from workcell.errors import InvalidArgumentError, PermissionDeniedError
from workcell_cli.terminal import notify

OPERATOR = "operator"


class Owned(Protocol):
    id: str
    tenant: str


Item = TypeVar("Item", bound=Owned)


async def act_for_owner(
    client: Connection, item_id: str, search: Callable[[], Awaitable[Iterable[Owned]]]
) -> bool:
    """For an id that is not the caller's own. True if the client now acts for its tenant."""
    if client.tenant:
        return False
    try:
        found = await search()
    except (PermissionDeniedError, InvalidArgumentError):  # not the operator, or not an id
        return False
    client.tenant = next((each.tenant for each in found if each.id == item_id), "")
    return bool(client.tenant)


def with_tenants(
    heading: Sequence[str],
    items: Iterable[Item],
    row: Callable[[Item], Sequence[str]],
    *,
    shown: bool,
) -> tuple[Sequence[str], list[Sequence[str]]]:
    """A table's heading and rows. If the tenant is `shown`, it follows the id."""

    def cells(others: Sequence[str], tenant: str) -> Sequence[str]:
        return [others[0], tenant, *others[1:]] if shown else others

    return cells(heading, "TENANT"), [cells(row(item), item.tenant) for item in items]


async def mention_others(
    plural: str, listed: Iterable[Owned], count_others: Callable[[], Awaitable[int]] | None
) -> None:
    """Follows a list. `count_others` is None if the caller has chosen whose things to list."""
    tenants, others = {each.tenant for each in listed}, 0
    if count_others and tenants <= {OPERATOR}:
        with suppress(PermissionDeniedError):
            others = await count_others()
    if others > 0:
        own = f"These are your own {plural}" if tenants else f"You have no {plural} of your own"
        notify(f"{own}. Tenants have {others:,}: add --all-tenants, or --tenant NAME.")
    elif not tenants:
        notify(f"No {plural}.")
