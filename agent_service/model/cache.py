"""Answers a request that opts in with the stored reply to the very same one."""

import asyncio
import hashlib
import json
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Protocol

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from agent_service.model import stored
from agent_service.model.protocol import (
    AssistantMessage,
    Model,
    ModelEvent,
    ModelRequest,
    Reply,
    TextDelta,
    Usage,
)

MAX_ENTRY_BYTES = 256 * 1024
_NONCE_BYTES = 12


class ReplyStore(Protocol):
    async def get(self, tenant: str, key: str) -> bytes | None:
        """None if there is no such entry, or it has expired."""

    async def put(
        self, tenant: str, key: str, value: bytes, ttl_seconds: float, max_entries: int
    ) -> None:
        """Replaces any entry with this key, and drops the tenant's oldest past `max_entries`."""


@dataclass(frozen=True)
class Cached:
    inner: Model
    store: ReplyStore
    base_url: str
    ttl_seconds: float
    max_entries: int

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        # Half of the digest names the entry, and half encrypts it: a reply may hold secrets.
        digest = await asyncio.to_thread(self._digest, request)
        key, cipher = digest[:32].hex(), AESGCM(digest[32:])
        if message := _open(cipher, await self.store.get(request.tenant, key)):
            if message.text:
                yield TextDelta(message.text)
            yield Reply(message, Usage())
            return
        async with aclosing(self.inner.stream(request)) as events:
            async for event in events:
                if isinstance(event, Reply) and _is_worth_keeping(event, request):
                    value = _seal(cipher, event.message)
                    if len(value) <= MAX_ENTRY_BYTES:
                        await self.store.put(
                            request.tenant, key, value, self.ttl_seconds, self.max_entries
                        )
                yield event

    def _digest(self, request: ModelRequest) -> bytes:
        identity = [
            [self.base_url, request.tenant, request.model, request.temperature, request.max_tokens],
            request.system,
            [vars(tool) for tool in request.tools],
            [stored.encode(message) for message in request.messages],
        ]
        return hashlib.sha512(json.dumps(identity, sort_keys=True).encode()).digest()


def _is_worth_keeping(reply: Reply, request: ModelRequest) -> bool:
    """A stand-in's answer, or a damaged one, should not outlive its cause."""
    damaged = reply.truncated or any(call.problem for call in reply.message.calls)
    return reply.message.model == request.model and not damaged


def _seal(cipher: AESGCM, message: AssistantMessage) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + cipher.encrypt(nonce, json.dumps(stored.encode(message)).encode(), None)


def _open(cipher: AESGCM, value: bytes | None) -> AssistantMessage | None:
    if value is None:
        return None
    try:
        text = cipher.decrypt(value[:_NONCE_BYTES], value[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        return None
    message = stored.decode(json.loads(text))
    return message if isinstance(message, AssistantMessage) else None
