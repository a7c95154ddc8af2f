"""`workcell token`."""

import argparse
import asyncio
from contextlib import AsyncExitStack
from datetime import datetime

from agent_service.settings import AgentSettings
from agent_service.store.sqlite.database import DATABASE_FILE, SqliteDatabase
from agent_service.store.tokens import REFRESH_SECONDS, Tokens
from workcell._client.client import Client
from workcell._common.channels import DEFAULT_AGENT_ADDRESS
from workcell.errors import ConfigurationError
from workcell_cli.arguments import Parser, duration
from workcell_cli.databases import add_plaintext, postgres_of
from workcell_cli.tables import local_time, print_table
from workcell_cli.terminal import notify

USAGE = """\
workcell token create NAME [--tenant TENANT]
       workcell token list
       workcell token revoke NAME
       workcell token scoped (--task ID | --sandbox ID) [--help] ..."""
DESCRIPTION = """\
Manages tenants' tokens, for both services. Run it where the services run, as their
user and with their settings. They need no restart, and need not be running."""
SCOPED_DESCRIPTION = """\
Asks a running agent service for a token that reaches one task or one sandbox, and
prints it. It ends when it expires, or when WORKCELL_TOKEN is revoked."""


def main(argv: list[str]) -> int:
    if argv[:1] == ["scoped"]:
        return _scoped(argv[1:])
    parser = Parser("token", DESCRIPTION, usage=USAGE)
    parser.add_argument("action", choices=("create", "list", "revoke"), help=argparse.SUPPRESS)
    parser.add_argument("name", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--tenant", help="whose token it is (the same as NAME)")
    add_plaintext(parser)
    options = parser.parse_intermixed_args(argv)
    if (options.action == "list") == bool(options.name):
        parser.error(f"`{options.action}` takes {'no' if options.name else 'a'} name")
    if options.tenant is not None and options.action != "create":
        parser.error("only `create` takes --tenant")
    asyncio.run(_act(options, AgentSettings.load()))
    return 0


def _scoped(argv: list[str]) -> int:
    parser = Parser("token scoped", SCOPED_DESCRIPTION)
    scope = parser.add_mutually_exclusive_group(required=True).add_argument
    scope("--task", dest="task_id", metavar="ID", help="to watch, steer, answer and cancel")
    scope("--sandbox", dest="sandbox_id", metavar="ID", help="to read, write and run commands in")
    parser.add_argument("--read-only", action="store_true", help="only to watch or read")
    parser.add_argument("--ttl", type=duration, metavar="DURATION", help="such as 10m (1h)")
    parser.add_server("the agent service (%(default)s)", DEFAULT_AGENT_ADDRESS)
    options = parser.parse_args(argv)
    fields = {n: getattr(options, n) for n in ("task_id", "sandbox_id", "read_only", "ttl")}

    async def create() -> None:
        async with Client(options.server, plaintext=options.plaintext) as client:
            made = await client.create_scoped_token(**fields)
        print(made.token)
        notify(f"It works until {local_time(made.expire_time)}.")

    asyncio.run(create())
    return 0


async def _act(options: argparse.Namespace, settings: AgentSettings) -> None:
    async with AsyncExitStack() as stack:
        database = postgres_of(settings, plaintext=options.plaintext) or _sqlite(settings)
        stack.push_async_callback(database.close)
        await database.migrate()
        tokens = Tokens(database)
        if options.action == "create":
            tenant = options.name if options.tenant is None else options.tenant
            token = await tokens.create(options.name, tenant)
        elif options.action == "revoke":
            await tokens.revoke(options.name)
        if not settings.database_url:
            await tokens.publish(settings.token_list_path())
        elif options.action != "list":
            await asyncio.sleep(2 * REFRESH_SECONDS)  # until every replica has copied the change
        if options.action == "create":
            print(token)
            notify(f"For the tenant {tenant}. Only its hash is kept, in {database.name}.")
        elif options.action == "list":
            await _show(tokens)


def _sqlite(settings: AgentSettings) -> SqliteDatabase:
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        (settings.data_dir / DATABASE_FILE).touch(mode=0o600)
    except OSError as error:
        raise ConfigurationError(
            f"Can't use the data folder: {error}. Run this as the services' user, with their "
            "WORKCELL_DATA_DIR."
        ) from None
    return SqliteDatabase(settings.data_dir / DATABASE_FILE, settings.disk_reserve_bytes)


async def _show(tokens: Tokens) -> None:
    if not (rows := await tokens.all()):
        notify("No tokens.")
        return
    table = [(row.name, row.tenant, _time(row.created_at), _time(row.revoked_at)) for row in rows]
    print_table(("NAME", "TENANT", "CREATED", "REVOKED"), table)


def _time(moment: float | None) -> str:
    return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M}" if moment else ""
