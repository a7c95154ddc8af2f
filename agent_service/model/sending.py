"""A request's body that can be withdrawn until its last byte."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

BeforeSend = Callable[[], Awaitable[None]]


@dataclass
class WithdrawableBody:
    """No server acts on part of a body, so `before_send` can wait until the rest has left.

    Connecting and uploading then come before it, and only one write to the socket comes after.
    """

    content: bytes
    before_send: BeforeSend | None
    withdrawal: Exception | None = None
    """What `before_send` raised, which an HTTP client reports as a failure of its own."""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self.content[:-1]
        if self.before_send:
            try:
                await self.before_send()
            except Exception as error:
                self.withdrawal = error
                raise
        yield self.content[-1:]
