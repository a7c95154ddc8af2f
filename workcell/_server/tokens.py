"""Tenants' tokens as a service knows them: a file of their hashes, which needs no database."""

import asyncio
import hashlib
import os
import time
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from workcell._server.logs import log
from workcell.errors import UnavailableError

TOKEN_PREFIX = "wct_"


def token_hash(token: str) -> str:
    """A token is 256 random bits, so it needs neither salt nor a slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


class TokenOwner(BaseModel):
    name: str
    tenant: str


class TokenList(BaseModel):
    by_hash: dict[str, TokenOwner] = {}
    expires: float | None = None
    """Set in a cluster, where a copy that nobody refreshes would miss revocations."""

    @cached_property
    def hash_by_name(self) -> dict[str, str]:
        return {owner.name: each for each, owner in self.by_hash.items()}

    def require_fresh(self) -> None:
        if self.expires and self.expires < time.time():
            raise UnavailableError(
                "TOKENS_STALE", "This replica can't tell which tokens are revoked. Try again."
            )


class TokenFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._list = TokenList()
        self._version: tuple[int, ...] = ()

    async def find(self, token: str) -> TokenOwner | None:
        tokens = await self._current()
        if owner := tokens.by_hash.get(token_hash(token)):
            tokens.require_fresh()
        return owner

    async def hash_of(self, name: str) -> str | None:
        """None if that token is revoked."""
        tokens = await self._current()
        if found := tokens.hash_by_name.get(name):
            tokens.require_fresh()
        return found

    async def _current(self) -> TokenList:
        try:
            status = await asyncio.to_thread(os.stat, self._path)
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            if version != self._version:
                text = await asyncio.to_thread(self._path.read_bytes)
                self._list, self._version = TokenList.model_validate_json(text), version
        except FileNotFoundError:
            return TokenList()
        except (OSError, ValidationError) as error:
            log.error("tokens_unreadable", path=self._path, cause=error)
            raise UnavailableError(
                "TOKENS_UNREADABLE",
                "The service can't read its list of tokens. `workcell token list` writes it anew.",
            ) from None
        return self._list
