"""Tenants' tokens. The table is the truth, and both services read a file that is copied from it."""

import asyncio
import re
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
from sqlalchemy import Row, func, select, update

from agent_service.interruptions import StoreUnavailableError
from agent_service.store.database import Database
from agent_service.store.schema import tokens
from workcell import errors
from workcell._server.auth import OPERATOR_TENANT
from workcell._server.logs import log
from workcell._server.tokens import TOKEN_PREFIX, TokenList, TokenOwner, token_hash
from workcell._tenant_limits import TENANT_NAME

REFRESH_SECONDS = 1.0
COPY_LIFE_SECONDS = 30.0
LOCK_WAIT_SECONDS = 30


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(self, name: str, tenant: str) -> str:
        """A name is never used twice, so that it means one token throughout the audit log."""
        for given in (name, tenant):
            if given == OPERATOR_TENANT or not re.fullmatch(TENANT_NAME, given):
                raise errors.InvalidArgumentError(
                    "BAD_NAME",
                    f"{given[:80]!r} can't name a token or a tenant. Use up to 63 small letters, "
                    f"digits, `-` and `_`, and not `{OPERATOR_TENANT}`.",
                )
        token = TOKEN_PREFIX + secrets.token_urlsafe(32)
        adding = self._database.upsert(tokens).values(
            name=name, tenant=tenant, hash=token_hash(token), created_at=time.time()
        )
        if not await self._database.first(adding.on_conflict_do_nothing().returning(tokens.c.name)):
            raise errors.AlreadyExistsError(
                "TOKEN_EXISTS",
                f"A token has had the name {name}. Choose another, and add --tenant {tenant}.",
            )
        return token

    async def revoke(self, name: str) -> None:
        revoked_at = func.coalesce(tokens.c.revoked_at, time.time())
        revoking = update(tokens).where(tokens.c.name == name).values(revoked_at=revoked_at)
        if not (name.isprintable() and await self._database.change(revoking, essential=True)):
            raise errors.NotFoundError(
                "TOKEN_NOT_FOUND",
                f"No token has the name {name[:80]!r}. See `workcell token list`.",
            )

    async def all(self) -> Sequence[Row[Any]]:
        return await self._database.all(select(tokens).order_by(tokens.c.tenant, tokens.c.name))

    async def all_revoked(self, tenant: str) -> bool:
        """False for a tenant that never had one, for which only the operator acts."""
        rows = await self._database.all(select(tokens).where(tokens.c.tenant == tenant))
        return bool(rows) and all(row.revoked_at for row in rows)

    async def publish(self, path: Path) -> None:
        """If other machines change the table too, the copy expires."""
        expires = time.time() + COPY_LIFE_SECONDS if self._database.is_shared else None
        try:
            # Locked from the reading on, or a slower writer could bring a revoked token back.
            async with filelock.AsyncFileLock(f"{path}.lock", timeout=LOCK_WAIT_SECONDS):
                by_hash = {
                    row.hash: TokenOwner(name=row.name, tenant=row.tenant)
                    for row in await self.all()
                    if not row.revoked_at
                }
                listed = TokenList(by_hash=by_hash, expires=expires)
                # A start, and a revocation, must work on a full disk.
                await self._database.run_essential(lambda _: _write(path, listed))
        except OSError as error:
            raise errors.ConfigurationError(
                f"Can't write the list of tokens: {error}. Check WORKCELL_TOKENS_PATH."
            ) from None

    async def keep_published(self, path: Path) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                await self.publish(path)
            except (StoreUnavailableError, errors.ConfigurationError) as error:
                log.warning("tokens_not_refreshed", cause=error)


def _write(path: Path, tokens: TokenList) -> None:
    draft = Path(f"{path}.new")
    draft.write_text(tokens.model_dump_json())
    draft.replace(path)
