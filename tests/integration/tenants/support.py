"""Tenants' tokens, and callers that hold them."""

import copy
import json
import sqlite3
import uuid
from contextlib import closing

from agent_service.store.sqlite.database import DATABASE_FILE, SqliteDatabase
from agent_service.store.tokens import Tokens
from tests.support.sandboxes import Stub
from workcell.settings import Settings


class Tenant:
    def __init__(self, stack, name, token_name, token):
        self.name, self.token_name, self.token = name, token_name, token
        self.headers = {"authorization": f"Bearer {token}"}
        self.agent = copy.copy(stack)
        self.agent.metadata = tuple(self.headers.items())
        self.sandboxes = self.on(stack._sandbox_channel)

    def on(self, channel):
        stub = Stub(channel)
        stub._metadata = self.agent.metadata
        return stub


class Operator:
    """Does what `workcell token` does, without a process for each change."""

    def __init__(self, stack):
        self._stack = stack
        environment = stack.agent.environment
        self.path = Settings(
            data_dir=stack.agent.data_dir, tokens_path=environment.get("WORKCELL_TOKENS_PATH")
        ).token_list_path()

    async def tenant(self, name=""):
        token_name = f"key-{uuid.uuid4().hex[:12]}"
        name = name or f"tenant-{uuid.uuid4().hex[:12]}"
        token = await self._change(lambda tokens: tokens.create(token_name, name))
        return Tenant(self._stack, name, token_name, token)

    async def revoke(self, tenant):
        await self._change(lambda tokens: tokens.revoke(tenant.token_name))

    async def _change(self, change):
        database = SqliteDatabase(self._stack.agent.data_dir / DATABASE_FILE)
        try:
            result = await change(tokens := Tokens(database))
            await tokens.publish(self.path)
        finally:
            await database.close()
        return result


def audit(service, **wanted):
    """The service's audit records that have these values."""
    text = (service.data_dir / "audit" / f"{service.module}.jsonl").read_text()
    records = map(json.loads, text.split("\n")[:-1])
    return [record for record in records if wanted.items() <= record.items()]


def sql(service, statement, *values):
    with closing(sqlite3.connect(service.data_dir / DATABASE_FILE)) as database, database:
        return database.execute(statement, values).fetchall()
