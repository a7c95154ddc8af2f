"""Sends the outbox to the operator's webhook, signed as Standard Webhooks specifies."""

import asyncio
import base64
import hmac
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
from google.protobuf.json_format import MessageToDict
from prometheus_client import Counter, Gauge
from sqlalchemy import Row

from agent_service.model.connections import LOOPBACK_HOSTS
from agent_service.settings.telemetry import TelemetrySettings, signing_key
from agent_service.store.outbox import Outbox
from workcell._server.logs import log
from workcell.agent import v1 as pb

AT_ONCE = 16
POLL_SECONDS = 0.25
MAX_WAIT_SECONDS = 3600
DRAIN_SECONDS = 5.0
MAX_REPLY_BYTES = 64 * 1024

_EVENTS = Counter("workcell_webhook_events", "What became of each try to send one.", ["outcome"])
_EVENTS.labels("dropped")  # an alert sees no increase in a series that begins at 1
_BACKLOG = Gauge("workcell_webhook_backlog", "Events that the receiver is yet to take.")


@asynccontextmanager
async def publishing(
    outbox: Outbox, settings: TelemetrySettings, *, ephemeral: bool
) -> AsyncIterator[None]:
    if not settings.webhook_url:
        yield
        return
    url = httpx.URL(settings.webhook_url.get_secret_value())
    async with httpx.AsyncClient(timeout=None, trust_env=url.host not in LOOPBACK_HOSTS) as client:
        sending = asyncio.create_task(_Webhook(outbox, settings, client, url).run())
        try:
            yield
            if ephemeral:  # its outbox ends with it
                await _drain(outbox)
        finally:
            sending.cancel()
            await asyncio.wait([sending])


async def _drain(outbox: Outbox) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            while await outbox.size():  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS / 5)
    if left := await outbox.size():
        log.error("webhook_events_dropped", count=left, cause="The private instance has ended.")


class _Webhook:
    def __init__(
        self, outbox: Outbox, settings: TelemetrySettings, client: httpx.AsyncClient, url: httpx.URL
    ) -> None:
        assert settings.webhook_secret
        self._outbox, self._settings, self._client, self._url = outbox, settings, client, url
        self._key = signing_key(settings.webhook_secret)

    async def run(self) -> None:
        while True:
            try:
                await self._bound_backlog()
                if await self._send_some():
                    continue
            except Exception:
                log.exception("webhook_paused")
            await asyncio.sleep(POLL_SECONDS)

    async def _bound_backlog(self) -> None:
        size, most = await self._outbox.size(), self._settings.webhook_backlog
        if size > most and (dropped := await self._outbox.drop_oldest(most)):
            _EVENTS.labels("dropped").inc(dropped)
            log.error("webhook_events_dropped", count=dropped, cause="WORKCELL_WEBHOOK_BACKLOG")
        _BACKLOG.set(min(size, most))

    async def _send_some(self) -> bool:
        """Whether the receiver took any, and so is worth more at once."""
        rows = await self._outbox.take(AT_ONCE, 2 * self._settings.webhook_timeout_seconds)
        if not rows:
            return False
        outcomes = await asyncio.gather(*map(self._attempt, rows))
        due_again = {
            row.id: time.time() + min(2**row.failures, MAX_WAIT_SECONDS)
            for row, outcome in zip(rows, outcomes, strict=True)
            if outcome == "failed"
        }
        await self._outbox.settle({row.id for row in rows} - due_again.keys(), due_again)
        return "delivered" in outcomes

    async def _attempt(self, row: Row[Any]) -> str:
        event, outcome = pb.Event.FromString(row.event), "delivered"
        try:
            await self._post(row, event)
        except Exception as error:  # whatever is wrong with one event must not hold up the rest
            is_last = row.failures + 1 >= self._settings.webhook_attempts
            outcome = "dropped" if is_last else "failed"
            refused = isinstance(error, httpx.HTTPStatusError) and error.response.status_code
            (log.error if is_last else log.warning)(
                f"webhook_event_{outcome}",
                task_id=event.task_id,
                sequence=event.sequence,
                cause=refused or type(error).__name__,
            )
        _EVENTS.labels(outcome).inc()
        return outcome

    async def _post(self, row: Row[Any], event: pb.Event) -> None:
        body = await asyncio.to_thread(_payload, row.tenant, row.labels or {}, event)
        message_id, now = f"{event.task_id}-{event.sequence}", str(int(time.time()))
        signature = hmac.digest(self._key, f"{message_id}.{now}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        async with (
            asyncio.timeout(self._settings.webhook_timeout_seconds),
            self._client.stream("POST", self._url, content=body, headers=headers) as reply,
        ):
            reply.raise_for_status()
            async for _ in reply.aiter_raw():  # only a reply that is read keeps its connection
                if reply.num_bytes_downloaded > MAX_REPLY_BYTES:
                    break


def _payload(tenant: str, labels: dict[str, str], event: pb.Event) -> bytes:
    return json.dumps(
        {
            "type": f"task.{event.WhichOneof('kind')}",
            "timestamp": event.time.ToJsonString(),
            "data": {"tenant": tenant, "labels": labels, "event": MessageToDict(event)},
        }
    ).encode()
