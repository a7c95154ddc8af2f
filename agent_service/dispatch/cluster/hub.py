"""A hub that reaches the other replicas too, through PostgreSQL's NOTIFY.

Any of it may be lost. Readers then find stored events in the store, and miss only live ones.
"""

import asyncio
import base64
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import psycopg

from agent_service.journal.hub import LocalHub
from workcell._server.logs import log
from workcell.agent import v1 as pb

Connection = psycopg.AsyncConnection[Any]

CHANNEL = "workcell"
PIECE_CHARS = 7900
"""A notification holds under 8,000 bytes."""
MAX_UNSENT_BYTES = 2 * 1024 * 1024
# Commits that notify take turns across the whole server, so each carries all that has gathered.
GATHER_SECONDS = 0.005
RECONNECT_SECONDS = 0.5
LISTEN_WAIT_SECONDS = 10.0


class ClusterHub:
    """A batch has a line for each event, `TOPIC AFTER BASE64`, and for each wake-up, `TOPIC`."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._local = LocalHub()
        self.subscribe = self._local.subscribe
        self._parameters = parameters
        self._sender = secrets.token_hex(6)
        self._lines: list[str] = []
        self._bytes = 0
        self._wakes: set[str] = set()
        self._unsent = asyncio.Event()
        self._listening = asyncio.Event()

    def publish(self, event: pb.Event, after: int) -> None:
        self._local.publish(event, after)
        if self._bytes < MAX_UNSENT_BYTES:
            text = base64.b64encode(event.SerializeToString()).decode()
            self._lines.append(f"{event.task_id} {after} {text}")
            self._bytes += len(text)
        elif event.sequence:
            self._wakes.add(event.task_id)
        self._unsent.set()

    def wake(self, topic: str) -> None:
        self._local.wake(topic)
        self._wakes.add(topic)
        self._unsent.set()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator["ClusterHub"]:
        jobs = [
            asyncio.create_task(self._keep_connected(job)) for job in (self._listen, self._send)
        ]
        try:
            with suppress(TimeoutError):  # readers poll until it does
                async with asyncio.timeout(LISTEN_WAIT_SECONDS):
                    await self._listening.wait()
            yield self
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
        while True:
            await self._unsent.wait()
            self._unsent.clear()
            lines = [*self._lines, *self._wakes]
            self._lines, self._bytes, self._wakes = [], 0, set()
            batch = "\n".join(lines)
            starts = range(0, len(batch), PIECE_CHARS)
            # One transaction's notifications arrive together and in order. Each piece says how many
            # follow, which also keeps PostgreSQL from folding two that are alike.
            pieces = [
                f"{self._sender} {len(starts) - number} {batch[start : start + PIECE_CHARS]}"
                for number, start in enumerate(starts, 1)
            ]
            try:
                await connection.execute(
                    "SELECT pg_notify(%s, piece) FROM unnest(%b::text[]) AS piece",
                    [CHANNEL, pieces],
                )
            except psycopg.Error:
                self._wakes.update(line.partition(" ")[0] for line in lines)
                self._unsent.set()
                raise
            await asyncio.sleep(GATHER_SECONDS)

    async def _listen(self, connection: Connection) -> None:
        # A frozen listener is dropped, or the server would keep every notification for it.
        await connection.execute(f"SET tcp_user_timeout = '30s'; LISTEN {CHANNEL}")
        self._listening.set()
        for topic in self._local.subscriptions:  # for what was missed meanwhile
            self._local.wake(topic)
        pieces = []
        async for notification in connection.notifies():
            sender, following, piece = notification.payload.split(" ", 2)
            if sender != self._sender:
                pieces.append(piece)
                if following == "0":
                    self._deliver("".join(pieces))
                    pieces.clear()

    def _deliver(self, batch: str) -> None:
        for line in batch.split("\n"):
            topic, _, rest = line.partition(" ")
            if not rest:
                self._local.wake(topic)
            elif topic in self._local.subscriptions:
                after, text = rest.split(" ")
                self._local.publish(pb.Event.FromString(base64.b64decode(text)), int(after))
