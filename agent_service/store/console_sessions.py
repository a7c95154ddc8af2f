"""The console's sessions and sign-in links. Only the hashes of their secrets are kept."""

import secrets
import time
from dataclasses import asdict
from typing import Literal

from sqlalchemy import Connection, and_, delete, insert, select

from agent_service.store.database import Database, Filter
from agent_service.store.schema import console_sessions
from workcell._server.auth import Grant
from workcell._server.tokens import token_hash

Kind = Literal["session", "link"]

# Of each kind, for one token and tenant. One more ends the oldest.
MAX_PER_TOKEN = 100

_row = console_sessions.c


class ConsoleSessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(self, kind: Kind, grant: Grant, expires: float) -> str:
        """Gives its secret."""
        secret = secrets.token_urlsafe(48)
        surplus = (
            select(_row.hash)
            .filter_by(kind=kind, tenant=grant.tenant, token_name=grant.token_name)
            .order_by(_row.expires_at.desc())
            .offset(MAX_PER_TOKEN - 1)
        )
        stale = (_row.expires_at <= time.time()) | _row.hash.in_(surplus)
        values = {"hash": token_hash(secret), "kind": kind, "expires_at": expires} | asdict(grant)

        def transaction(connection: Connection) -> None:
            connection.execute(delete(console_sessions).where(stale))
            connection.execute(insert(console_sessions), values)

        # A full disk is when an operator most needs to look.
        await self._database.run_ending(transaction)
        return secret

    async def find(self, secret: str, kind: Kind = "session") -> Grant | None:
        finding = select(_row.tenant, _row.token_name, _row.fingerprint).where(_live(secret, kind))
        row = await self._database.first(finding)
        return Grant(row.tenant, row.token_name, row.fingerprint) if row else None

    async def end(self, secret: str, kind: Kind = "session") -> bool:
        """True for only one of the callers that try, on whichever replicas."""
        ending = delete(console_sessions).where(_live(secret, kind))
        return bool(await self._database.change(ending, essential=True))


def _live(secret: str, kind: Kind) -> Filter:
    return and_(_row.hash == token_hash(secret), _row.kind == kind, _row.expires_at > time.time())
