"""Paging for the list RPCs of both services, as AIP-158 describes it."""

from typing import Generic, Protocol, TypeVar

from google.protobuf.message import Message

from workcell.errors import InvalidArgumentError

Item = TypeVar("Item", bound=Message | str)

MAX_PAGE_BYTES = 800 * 1024
"""Keeps a reply under 1 MiB."""


class ListRequest(Protocol):
    page_size: int
    page_token: str


def check_page_size(request: ListRequest, reason: str) -> None:
    if request.page_size < 0:
        raise InvalidArgumentError(reason, "page_size can't be negative.")


def bad_page_token() -> InvalidArgumentError:
    return InvalidArgumentError(
        "BAD_REQUEST", "page_token must be the next_page_token of this list's previous page."
    )


class Page(Generic[Item]):
    """Collects one reply's items, up to the page's size and `MAX_PAGE_BYTES`."""

    def __init__(
        self,
        request: ListRequest,
        default_size: int,
        max_size: int | None = None,
        *,
        reason: str = "BAD_REQUEST",
    ) -> None:
        check_page_size(request, reason)
        size = request.page_size or default_size
        self._size = min(size, max_size or size)
        self._bytes = 0
        self._last_token = ""
        self.items: list[Item] = []
        self.next_token = ""
        self.limit = self._size + 1
        """How many items to offer. The extra one shows whether there is another page."""

    def add(self, item: Item, token: str) -> bool:
        """False if the page is full. `token` is the one that continues the list after this item."""
        self._bytes += len(item.encode()) if isinstance(item, str) else item.ByteSize()
        if len(self.items) == self._size or (self.items and self._bytes > MAX_PAGE_BYTES):
            self.next_token = self._last_token
            return False
        self.items.append(item)
        self._last_token = token
        return True
