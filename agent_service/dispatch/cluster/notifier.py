"""Carries lines of text between replicas, in batches, through PostgreSQL's NOTIFY."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import psycopg

from workcell._server.logs import log

Connection = psycopg.AsyncConnection[Any]

EVERYONE = "workcell"
PIECE_CHARS = 7900
"""A notification holds under 8,000 bytes."""
MAX_UNSENT_BYTES = 2 * 1024 * 1024
# Commits that notify take turns across the whole server, and each wakes every listener's backend,
# whatever its channel. So the replicas share this rate, and a commit carries all that has gathered.
CLUSTER_COMMITS_PER_SECOND = 400
MIN_GATHER_SECONDS = 0.005
COUNTED_SECONDS = 30.0
"""For this long after it was last heard, a replica counts as one of those that share the rate."""
RECONNECT_SECONDS = 0.5
LISTEN_WAIT_SECONDS = 10.0

_NOTIFY = "SELECT pg_notify(channel, piece) FROM unnest(%b::text[], %b::text[]) t (channel, piece)"


class Notifier:
    def __init__(
        self,
        parameters: dict[str, Any],
        on_line: Callable[[str, str], None],
        on_connect: Callable[[], None],
    ) -> None:
        """`on_line` gets the sender's name and the line. Before `on_connect`, lines may be lost."""
        self._name = f"{EVERYONE}_{secrets.token_hex(6)}"
        self._parameters = parameters
        self._on_line, self._on_connect = on_line, on_connect
        self._unsent: defaultdict[str, dict[str, None]] = defaultdict(dict)  # lines, by recipient
        self._unsent_bytes = 0
        self._heard_at: dict[str, float] = {}
        self._has_lines, self._has_urgent_lines = asyncio.Event(), asyncio.Event()
        self._listening = asyncio.Event()

    @property
    def is_full(self) -> bool:
        """From then on, send only lines that repeat, since a batch holds each line once."""
        return self._unsent_bytes >= MAX_UNSENT_BYTES

    def send(self, line: str, to: str = EVERYONE, *, urgent: bool = False) -> None:
        self._unsent[to][line] = None
        self._unsent_bytes += len(line)
        self._has_lines.set()
        if urgent:
            self._has_urgent_lines.set()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        jobs = [
            asyncio.create_task(self._keep_connected(job)) for job in (self._listen, self._send)
        ]
        try:
            with suppress(TimeoutError):  # readers poll until it does
                async with asyncio.timeout(LISTEN_WAIT_SECONDS):
                    await self._listening.wait()
            yield
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)

    async def _keep_connected(self, job: Callable[[Connection], Awaitable[None]]) -> None:
        while True:
            try:
                connecting = psycopg.AsyncConnection.connect(**self._parameters, autocommit=True)
                async with await connecting as connection:
                    await job(connection)
            except Exception as error:
                log.warning("notifications_interrupted", error=repr(error))
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _send(self, connection: Connection) -> None:
        self._on_connect()
        while True:
            await self._has_lines.wait()
            channels, pieces = zip(*self._take_pieces(), strict=True)
            await connection.execute(_NOTIFY, [list(channels), list(pieces)])
            await self._gather()

    def _take_pieces(self) -> Iterator[tuple[str, str]]:
        """One transaction's notifications arrive together and in order.

        Each piece says how many follow, which also keeps PostgreSQL from folding two alike.
        """
        unsent, self._unsent, self._unsent_bytes = self._unsent, defaultdict(dict), 0
        self._has_lines.clear()
        self._has_urgent_lines.clear()
        for channel, lines in unsent.items():
            batch = "\n".join(lines)
            starts = range(0, len(batch), PIECE_CHARS)
            for number, start in enumerate(starts, 1):
                piece = batch[start : start + PIECE_CHARS]
                yield channel, f"{self._name} {len(starts) - number} {piece}"

    async def _gather(self) -> None:
        await asyncio.sleep(MIN_GATHER_SECONDS)
        since = time.monotonic() - COUNTED_SECONDS
        self._heard_at = {name: at for name, at in self._heard_at.items() if at > since}
        share = (len(self._heard_at) + 1) / CLUSTER_COMMITS_PER_SECOND
        if share > MIN_GATHER_SECONDS:
            with suppress(TimeoutError):
                async with asyncio.timeout(share - MIN_GATHER_SECONDS):
                    await self._has_urgent_lines.wait()

    async def _listen(self, connection: Connection) -> None:
        # A frozen listener is dropped, or the server would keep every notification for it.
        await connection.execute(
            f"SET tcp_user_timeout = '30s'; LISTEN {EVERYONE}; LISTEN {self._name}"
        )
        self._listening.set()
        self._on_connect()
        pieces = []
        async for notification in connection.notifies():
            sender, following, piece = notification.payload.split(" ", 2)
            if sender != self._name:
                pieces.append(piece)
                if following == "0":
                    self._heard_at[sender] = time.monotonic()
                    for line in "".join(pieces).split("\n"):
                        self._on_line(sender, line)
                    pieces.clear()
