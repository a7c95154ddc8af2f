"""`workcell usage`."""

import argparse
import sys
from datetime import UTC
from functools import partial

from workcell._client.client import Client
from workcell._common.channels import DEFAULT_AGENT_ADDRESS
from workcell._common.usage_csv import usage_csv
from workcell.agent import v1 as pb
from workcell.errors import PermissionDeniedError
from workcell_cli.arguments import Parser
from workcell_cli.display import to_json
from workcell_cli.signals import Stop, run_command
from workcell_cli.tables import clock_time, print_table
from workcell_cli.terminal import notify

DESCRIPTION = """\
Adds up the tasks that ended, and the tokens, cost and sandbox time that were used.
The operator sees every tenant's, and a tenant its own. Dates and times are in UTC,
and times are widened to whole hours. Deleting a task changes no total."""
GROUPS = ("tenant", "day", "model")
HEADINGS = ("TASKS", "SUCCEEDED", "VERIFIED", "TOKENS", "USD", "SANDBOX TIME")


def main(argv: list[str]) -> int:
    parser = Parser("usage", DESCRIPTION)
    parser.add_list(
        "--by", "--group-by", type=_groups, metavar="GROUPS", help="such as day,model (tenant)"
    )
    parser.add_dates("what was used", UTC)
    parser.add_tenant(every="add up every tenant's, which is the default")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--csv", action="store_true", help="print a CSV file, with every figure")
    add("--json", action="store_true", help="print protobuf's JSON form, one row a line")
    parser.add_server("the agent service (%(default)s)", DEFAULT_AGENT_ADDRESS)
    options = parser.parse_args(argv)
    groups = list(dict.fromkeys(name for each in options.by for name in each)) or ["tenant"]

    async def act(_: Stop) -> int:
        usage = await _read(options, groups)
        if options.csv:
            sys.stdout.buffer.write(usage_csv(usage.rows).encode())
        elif options.json:
            for row in usage.rows:
                print(to_json(row))
        else:
            _print(usage, groups)
        return 0

    return run_command(act)


def _groups(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(GROUPS):
        raise argparse.ArgumentTypeError(f"{text!r} is not one or more of {','.join(GROUPS)}")
    return names


async def _read(options: argparse.Namespace, groups: list[str]) -> pb.GetUsageResponse:
    async with Client(options.server, plaintext=options.plaintext) as client:
        read = partial(
            client.usage, group_by=groups, start_time=options.since, end_time=options.until
        )
        if options.tenant or options.all_tenants:
            return await read(tenant=options.tenant, all_tenants=options.all_tenants)
        try:
            return await read(all_tenants=True)
        except PermissionDeniedError:
            return await read()


def _print(usage: pb.GetUsageResponse, groups: list[str]) -> None:
    if not usage.rows:
        return notify("Nothing was used.")
    rows = [[getattr(row, name) or "-" for name in groups] + _figures(row) for row in usage.rows]
    if len(rows) > 1:
        rows.append(["Total", *[""] * (len(groups) - 1), *_figures(usage.total)])
    print_table([*map(str.upper, groups), *HEADINGS], rows, numbers=len(HEADINGS))
    if unpriced := usage.total.unpriced_tokens:
        notify(f"+ The cost leaves out {unpriced:,} tokens whose price is unknown.")
    return None


def _figures(row: pb.UsageRow) -> list[str]:
    return [
        f"{row.tasks:,}",
        f"{row.succeeded_tasks:,}",
        f"{row.verified_tasks:,}",
        f"{row.tokens:,}",
        f"{row.cost_usd:,.4f}{'+' if row.unpriced_tokens else ''}",
        clock_time(row.sandbox_seconds),
    ]
