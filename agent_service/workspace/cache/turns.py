"""Lets one of the tasks that want the same setup run it, while the others wait for its result."""

import asyncio
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass
class Turn:
    was_in_vain: bool = False
    """Set it if the setup failed or can't be cached. Those who waited then all run it at once."""
    _over: asyncio.Event = field(default_factory=asyncio.Event)


class Turns:
    def __init__(self) -> None:
        self._current: dict[Hashable, Turn] = {}

    @asynccontextmanager
    async def take(self, keys: Sequence[Hashable]) -> AsyncIterator[Turn]:
        """The keys go from the likely match to the certain one. It waits once for each, at most."""
        waiting = list(keys)
        while waiting and (other := self._current.get(waiting[0])):
            await other._over.wait()
            waiting = [] if other.was_in_vain else waiting[1:]
        turn, held = Turn(), [key for key in waiting if key not in self._current]
        self._current |= dict.fromkeys(held, turn)
        try:
            yield turn
        finally:
            for key in held:
                del self._current[key]
            turn._over.set()
