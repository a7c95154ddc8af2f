"""Orders the tenants that wait for a limited number of slots."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class FairQueue(Generic[T]):
    """The tenant that holds the fewest slots is next. Each tenant's own items keep their order."""

    def __init__(self) -> None:
        self.in_use: Counter[str] = Counter()
        self._waiting: dict[str, dict[T, None]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    def is_active(self, tenant: str) -> bool:
        return tenant in self.in_use or tenant in self._waiting

    def add(self, tenant: str, item: T, *, first: bool = False) -> None:
        items = self._waiting.setdefault(tenant, {})
        if first:
            self._waiting[tenant] = {item: None} | items
        else:
            items[item] = None

    def discard(self, tenant: str, item: T) -> None:
        if items := self._waiting.get(tenant):
            items.pop(item, None)
            if not items:
                del self._waiting[tenant]

    def heads(self) -> list[tuple[str, T]]:
        """Each waiting tenant with its first item, in the order in which to serve them."""
        tenants = sorted(self._waiting, key=self.in_use.__getitem__)
        return [(tenant, next(iter(self._waiting[tenant]))) for tenant in tenants]

    def take(self, tenant: str, item: T) -> None:
        """Gives it a slot, and sends its tenant behind those that hold as many."""
        self.discard(tenant, item)
        self.in_use[tenant] += 1
        if tenant in self._waiting:
            self._waiting[tenant] = self._waiting.pop(tenant)

    def release(self, tenant: str) -> None:
        self.in_use -= Counter([tenant])
