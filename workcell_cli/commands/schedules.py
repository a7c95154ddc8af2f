"""`workcell schedules`."""

import argparse
from contextlib import nullcontext
from functools import partial

from workcell._client.client import Client
from workcell._client.connection import build
from workcell._client.folder import PackedFolder, pack
from workcell._common.channels import DEFAULT_AGENT_ADDRESS
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError
from workcell_cli.arguments import Parser, choose_action, duration
from workcell_cli.display import to_json
from workcell_cli.git_options import add_git_options, git_request
from workcell_cli.signals import run_command
from workcell_cli.tables import local_time, print_table
from workcell_cli.task_options import add_task_options, propose_setup, task_request
from workcell_cli.tenants import act_for_owner, mention_others, with_tenants
from workcell_cli.terminal import literal, notify

GOAL_COLUMN_CHARACTERS = 60
DESCRIPTION = "Works with the schedules of a cluster, which start a task at set times."
SERVER = "the agent service (%(default)s)"


def main(argv: list[str]) -> int:
    action, parser, argv = choose_action("schedules", DESCRIPTION, _ACTIONS, argv)
    return action(parser, argv)


def _create(parser: Parser, argv: list[str]) -> int:
    """Make a schedule, with the options of `run`, and print its id."""
    add = parser.add_argument
    add("goal", metavar="GOAL", help="what the agent should do each time")
    timing = parser.add_mutually_exclusive_group(required=True).add_argument
    timing("--cron", metavar="LINE", help="such as '30 6 * * MON-FRI' or @daily")
    timing("--every", type=duration, metavar="DURATION", help="such as 30m, 6h or 1d")
    add("--time-zone", metavar="NAME", help="for --cron, such as Europe/Oslo (UTC)")
    add("--request-id", default="", metavar="ID", help="a repeat with it makes no second schedule")
    add("--no-upload", action="store_true", help="give the tasks no folder")
    add("--json", action="store_true", help="print the schedule in protobuf's JSON form")
    add_task_options(parser, default_mode="auto", server=SERVER)
    add_git_options(parser)
    parser.add_tenant()
    parser.set_defaults(server=DEFAULT_AGENT_ADDRESS, apply=False)
    options = parser.parse_args(argv)
    request = task_request(options)
    request.MergeFrom(git_request(parser, options))
    request.MergeFrom(build(pb.RunTaskRequest, goal=options.goal))
    options.no_setup |= options.no_upload
    with nullcontext() if options.git or options.no_upload else pack(options.folder) as packed:
        if packed and options.request_id:
            parser.error("--request-id needs --git or --no-upload, since each upload is a new one")
        return run_command(lambda _: _store(options, request, packed))


async def _store(
    options: argparse.Namespace, request: pb.RunTaskRequest, packed: PackedFolder | None
) -> int:
    async with Client(options.server, tenant=options.tenant, plaintext=options.plaintext) as client:
        await client.schedules()  # On one machine this fails, before anything is uploaded.
        if packed:
            request.workspace.artifact_id = await client.upload_artifact(packed.archive)
        await propose_setup(client, options, request)
        timing = {"cron": options.cron, "interval": options.every, "time_zone": options.time_zone}
        timing = {name: value for name, value in timing.items() if value is not None}
        schedule = await client.create_schedule(request, request_id=options.request_id, **timing)
    print(to_json(schedule) if options.json else literal(schedule.id))
    if packed:
        notify(f"Each task gets {options.folder.resolve()} as it is now. --git follows a branch.")
    if schedule.HasField("next_run_time"):
        notify(f"The next task starts at {local_time(schedule.next_run_time)}.")
    return 0


def _list(parser: Parser, argv: list[str]) -> int:
    """List the schedules, newest first."""
    parser.add_argument("--json", action="store_true", help="print protobuf's JSON form")
    parser.add_tenant(every="list every tenant's schedules")
    parser.add_server(SERVER, DEFAULT_AGENT_ADDRESS)
    options = parser.parse_args(argv)

    async def show(_: object) -> int:
        async with Client(
            options.server, tenant=options.tenant, plaintext=options.plaintext
        ) as client:
            await _show(client, options)
        return 0

    return run_command(show)


async def _show(client: Client, options: argparse.Namespace) -> None:
    schedules = await client.schedules(all_tenants=options.all_tenants)
    if options.json:
        for schedule in schedules:
            print(to_json(schedule))
    elif schedules:
        heading = ("ID", "WHEN", "NEXT", "LAST TASK", "REFUSED", "GOAL")
        print_table(*with_tenants(heading, schedules, _row, shown=options.all_tenants))

    async def count_others() -> int:
        return len(await client.schedules(all_tenants=True)) - len(schedules)

    is_chosen = options.all_tenants or options.tenant
    await mention_others("schedules", schedules, None if is_chosen else count_others)


def _row(schedule: pb.Schedule) -> tuple[str, ...]:
    timing = schedule.timing
    return (
        schedule.id,
        f"{timing.cron} {timing.time_zone}" if timing.cron else f"every {timing.interval.seconds}s",
        local_time(schedule.next_run_time),
        schedule.last_task_id or "-",
        schedule.last_error.reason or "-",
        schedule.goal[:GOAL_COLUMN_CHARACTERS],
    )


def _remove(parser: Parser, argv: list[str]) -> int:
    """Delete a schedule. The tasks that it started stay."""
    parser.add_argument("id", metavar="ID")
    parser.add_tenant()
    parser.add_server(SERVER, DEFAULT_AGENT_ADDRESS)
    options = parser.parse_args(argv)

    async def remove(_: object) -> int:
        async with Client(
            options.server, tenant=options.tenant, plaintext=options.plaintext
        ) as client:
            try:
                await client.delete_schedule(options.id)
            except NotFoundError:
                search = partial(client.schedules, all_tenants=True)
                if not await act_for_owner(client, options.id, search):
                    raise
                await client.delete_schedule(options.id)
        print(literal(f"Schedule {options.id}: deleted"))
        return 0

    return run_command(remove)


_ACTIONS = {"create": _create, "list": _list, "rm": _remove}
