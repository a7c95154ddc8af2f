"""`workcell tasks`."""

import argparse
import sys
from collections.abc import AsyncIterator
from typing import Any

from workcell._client.client import Client
from workcell._client.connection import build
from workcell._common.channels import DEFAULT_AGENT_ADDRESS
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError
from workcell_cli.arguments import Parser, positive
from workcell_cli.display import Display, status_name, to_json
from workcell_cli.following import Follower, exit_code
from workcell_cli.signals import Stop, run_command
from workcell_cli.tables import local_time
from workcell_cli.tenants import act_for_owner, mention_others
from workcell_cli.terminal import literal

GOAL_COLUMN_CHARACTERS = 60
STATUSES = {status_name(value): value for value in pb.TaskStatus.values() if value}
USAGE = """\
workcell tasks list [--all-tenants] [--search WORDS] [--status S] [--since WHEN] ...
       workcell tasks show ID [--patch]
       workcell tasks diff ID [--at SEQUENCE]
       workcell tasks watch ID [--after SEQUENCE] [--recap]
       workcell tasks resume ID [MESSAGE] [--at SEQUENCE]
       workcell tasks cancel ID
       workcell tasks delete ID"""
DESCRIPTION = """\
Works with the tasks of a running server. `resume` continues a finished task as a
new one, with its messages and files; it watches one that is still at work.
The operator can name any tenant's task."""


def main(argv: list[str]) -> int:
    parser = Parser("tasks", DESCRIPTION, usage=USAGE)
    add = parser.add_argument
    add("action", choices=_ACTIONS, help=argparse.SUPPRESS)
    add("id", nargs="?", help=argparse.SUPPRESS)
    add("message", nargs="?", help=argparse.SUPPRESS)
    add("--status", choices=STATUSES, metavar="S", help=", ".join(STATUSES))
    parser.add_pairs("--label", help="list only tasks with this label")
    add(
        "--search",
        default="",
        metavar="WORDS",
        help="list only those with these in id, goal or label",
    )
    parser.add_dates("tasks created")
    parser.add_tenant(every="list every tenant's tasks")
    add("--waiting-first", action="store_true", help="put those that need an answer on top")
    add("--limit", type=positive, default=50, metavar="N", help="list at most this many (50)")
    add("--patch", action="store_true", help="show only the patch, for `git apply`")
    add("--after", type=positive, default=0, metavar="SEQUENCE", help="watch from this event on")
    add("--recap", action="store_true", help="with --json, repeat the text that is under way")
    add("--at", type=positive, metavar="SEQUENCE", help="the event to resume after, or to diff")
    add("--json", action="store_true", help="print protobuf's JSON form, one message a line")
    parser.add_server("the agent service (%(default)s)", DEFAULT_AGENT_ADDRESS)
    options = parser.parse_intermixed_args(argv)
    if (options.action == "list") == bool(options.id):
        parser.error(f"`{options.action}` takes {'no' if options.id else 'a'} task id")
    if options.message and options.action != "resume":
        parser.error(f"`{options.action}` takes one task id")
    if options.all_tenants and options.action != "list":
        parser.error("only `list` takes --all-tenants")

    async def act(stop: Stop) -> int:
        async with Client(
            options.server, tenant=options.tenant, plaintext=options.plaintext
        ) as client:
            if options.id:
                await _reach(client, options.id)
            return await _ACTIONS[options.action](client, options, stop)

    return run_command(act)


async def _reach(client: Client, task_id: str) -> None:
    async def search() -> list[pb.Task]:
        return list((await _page(client, all_tenants=True, query=task_id)).tasks)

    try:
        await client.call(client.stub.GetTask, pb.GetTaskRequest(task_id=task_id))
    except NotFoundError:
        if not await act_for_owner(client, task_id, search):
            raise


async def _page(client: Client, **fields: Any) -> pb.ListTasksResponse:
    request = build(pb.ListTasksRequest, page_size=1, **fields)
    return await client.call(client.stub.ListTasks, request)


async def _list(client: Client, options: argparse.Namespace, _: Stop) -> int:
    filters = {
        "status": STATUSES.get(options.status, pb.TASK_STATUS_UNSPECIFIED),
        "labels": dict(options.label),
        "query": options.search,
        "start_time": options.since,
        "end_time": options.until,
    }
    is_chosen, listed = options.all_tenants or bool(options.tenant), []
    async for task in client.tasks(
        all_tenants=options.all_tenants, waiting_first=options.waiting_first or is_chosen, **filters
    ):
        listed.append(task)
        if len(listed) == options.limit:
            break
    width = max((len(task.tenant) for task in listed), default=0)
    for task in listed:
        tenant = [task.tenant.ljust(width)] * options.all_tenants
        status = "waiting" if task.needs_answer else status_name(task.status)
        goal = " ".join(task.goal.split())[:GOAL_COLUMN_CHARACTERS]
        row = "  ".join([task.id, *tenant, status.ljust(9), local_time(task.create_time), goal])
        print(to_json(task) if options.json else literal(row))

    async def count_others() -> int:
        everyones = await _page(client, count=True, all_tenants=True, **filters)
        return everyones.total_size - (await _page(client, count=True, **filters)).total_size

    await mention_others("tasks", listed, None if is_chosen else count_others)
    return 0


async def _show(client: Client, options: argparse.Namespace, _: Stop) -> int:
    task = await client.get(options.id)
    display = Display()
    if options.json:
        print(to_json(task))
    elif options.patch and sys.stdout.isatty():
        display.diff(task.result.patch.diff.decode(errors="replace"), max_lines=None)
    elif options.patch:
        sys.stdout.buffer.write(task.result.patch.diff)
    else:
        display.say(f"Task {task.id}: {status_name(task.status)}\nGoal: {task.goal}")
        if client.tenant:
            display.say(f"Tenant: {task.tenant}")
        for needed in task.pending_inputs:
            who = f"Branch {needed.branch} waits" if needed.branch else "Waits"
            display.say(f"{who} for an answer to {needed.name} (call {needed.call_id})", "yellow")
        if task.HasField("result"):
            display.result(task.result, task.result.patch)
    return 0


async def _diff(client: Client, options: argparse.Namespace, _: Stop) -> int:
    display = Display()
    sequences = [options.at] if options.at else [n async for n in _changes(client, options.id)]
    for sequence in sequences:
        async for file in client.step_diff(options.id, sequence):
            if options.json:
                print(to_json(file))
            else:
                path = literal(file.path).replace("\n", "\\n")  # or it could pass for a diff
                display.say(f"Event {sequence}: {path}{_remarks(file)}", "bold")
                if file.hunks:
                    display.diff(file.hunks, max_lines=None)
    return 0


async def _changes(client: Client, task_id: str) -> AsyncIterator[int]:
    """The numbers of the task's `files_changed` events so far."""
    last = (await client.get(task_id)).last_sequence
    async for event in client.watch(task_id):
        if event.HasField("files_changed"):
            yield event.sequence
        if event.sequence >= last:
            return


def _remarks(file: pb.FileDiff) -> str:
    old, new = file.old_mode, file.new_mode
    remarks = {
        "added": new and not old,
        "deleted": old and not new,
        f"mode {old} to {new}": old and new and old != new,
        "binary": file.binary,
        "cut short": file.truncated,
        "too large to compare": file.too_large,
    }
    return "".join(f" ({remark})" for remark, holds in remarks.items() if holds)


async def _watch(client: Client, options: argparse.Namespace, _: Stop) -> int:
    """Ctrl-C leaves the task running."""
    display = Display(as_json=options.json)
    with display.working():
        recap = options.recap or not options.json
        async for event in client.watch(options.id, options.after, recap=recap):
            display.show(event)
    return exit_code((await client.get(options.id)).result)


async def _resume(client: Client, options: argparse.Namespace, stop: Stop) -> int:
    task = await client.get(options.id)
    if not task.HasField("result") and not options.at:
        if options.message:
            await client.send_message(task.id, options.message)
        return await _watch(client, options, stop)
    goal = options.message or "Carry on with the task."
    events = client.stream(goal, continue_task_id=task.id, at_sequence=options.at)
    last = await Follower(client, stop, Display(as_json=options.json)).follow(events)
    return exit_code(last.finished.result)


async def _cancel(client: Client, options: argparse.Namespace, _: Stop) -> int:
    last_seen = (await client.get(options.id)).last_sequence
    await client.cancel(options.id)
    async for _event in client.watch(options.id, last_seen):
        pass
    print(literal(f"Task {options.id}: {status_name((await client.get(options.id)).status)}"))
    return 0


async def _delete(client: Client, options: argparse.Namespace, _: Stop) -> int:
    await client.delete(options.id)
    print(literal(f"Task {options.id}: deleted"))
    return 0


_ACTIONS = {
    "list": _list,
    "show": _show,
    "diff": _diff,
    "watch": _watch,
    "resume": _resume,
    "cancel": _cancel,
    "delete": _delete,
}
