"""Tenants' tokens as a service knows them: a file of their hashes, which needs no database."""

import asyncio
import hashlib
import os
import time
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


class TokenFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._list = TokenList()
        self._version: tuple[int, ...] = ()

    async def find(self, token: str) -> TokenOwner | None:
        tokens = await self._current()
        owner = tokens.by_hash.get(token_hash(token))
        if owner and tokens.expires and tokens.expires < time.time():
            raise UnavailableError(
                "TOKENS_STALE", "This replica can't tell which tokens are revoked. Try again."
            )
        return owner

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
