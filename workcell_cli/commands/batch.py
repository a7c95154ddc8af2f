"""`workcell batch`."""

import argparse
import asyncio
from collections import Counter
from contextlib import closing, nullcontext
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from workcell._client.client import Client
from workcell._client.launcher import agent_client
from workcell.errors import UnauthenticatedError, UnavailableError, WorkcellError
from workcell_cli import patches
from workcell_cli.approvals import Approver
from workcell_cli.arguments import FAILED, INTERRUPTED, Parser, positive
from workcell_cli.batch_file import Job, Results, read_jobs
from workcell_cli.display import never_began, status_name
from workcell_cli.following import Stop, follow, run_command
from workcell_cli.task_options import PRIVATE_UNLESS_NAMED
from workcell_cli.terminal import literal, notify

DESCRIPTION = """\
Runs a file with one task a line: a RunTask request in JSON, whose workspace may
also be the path of a folder. A rerun skips the tasks that have finished."""


def main(argv: list[str]) -> int:
    parser = Parser("batch", DESCRIPTION, usage="workcell batch FILE [options]")
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the tasks")
    add("-o", "--output", type=Path, metavar="FILE", help="the results (NAME.results.jsonl)")
    add("-j", "--concurrency", type=positive, default=4, metavar="N", help="tasks at once (4)")
    add("--retry-failed", action="store_true", help="run the tasks that failed again")
    parser.add_server(PRIVATE_UNLESS_NAMED)
    options = parser.parse_args(argv)
    jobs = asyncio.run(read_jobs(options.file))
    output = options.output or options.file.with_suffix(".results.jsonl")
    if output.exists() and output.samefile(options.file):
        parser.error("--output names the file of tasks")
    settled = {"succeeded"} if options.retry_failed else {"succeeded", "failed"}
    with closing(Results(output)) as results:
        due = [job for job in jobs if not settled & set(results.statuses[job.key])]
        if len(due) < len(jobs):
            notify(f"Skipping {len(jobs) - len(due)} of {len(jobs)} that finished before.")
        code = run_command(lambda stop: _run_all(options, due, results, stop)) if due else 0
        tally = Counter((results.statuses[job.key] or ["not run"])[-1] for job in jobs)
    summary = ", ".join(f"{number} {status}" for status, number in sorted(tally.items()))
    print(literal(f"{summary}. The results are in {output}"))
    return code or (0 if tally["succeeded"] == len(jobs) else FAILED)


async def _run_all(
    options: argparse.Namespace, jobs: list[Job], results: Results, stop: Stop
) -> int:
    console = Console()
    progress = Progress(
        *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=console,
        transient=True,
    )
    bar = progress.add_task("", total=len(jobs))
    waiting = iter(jobs)

    async def work(client: Client) -> None:
        while not stop.requested.is_set() and (job := next(waiting, None)):
            if options.server:  # which goes on with the tasks of a batch that is killed
                job.request.request_id = job.request.request_id or results.request_id(job)
            outcome = await _run_one(client, job, results, stop)
            print(literal(f"line {job.line}: {outcome}"), flush=True)
            progress.advance(bar)

    async with agent_client(options.server, options.plaintext) as client:
        with progress if console.is_terminal else nullcontext():
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in jobs[: options.concurrency]:
                        workers.create_task(work(client))
            except* (WorkcellError, BrokenPipeError) as errors:
                raise errors.exceptions[0] from None
    return INTERRUPTED if stop.requested.is_set() else 0


async def _run_one(client: Client, job: Job, results: Results, stop: Stop) -> str:
    try:
        events = client.stream(job.request, workspace=job.folder)
        last = await follow(client, events, Approver(client, stop).handle, stop)
    except (UnavailableError, UnauthenticatedError):  # no other line would fare better
        raise
    except WorkcellError as error:
        results.add(job, "refused", error={"reason": error.reason, "message": error.message})
        return f"refused: {error}"
    result = last.finished.result
    status = "refused" if never_began(result) else status_name(result.status)
    details = {"task_id": last.task_id, "result": MessageToDict(result)}
    if result.patch.diff:
        details["patch_file"] = str(patches.save(last.task_id, result.patch.diff))
    results.add(job, status, **details)
    return f"{status}: {result.error.message}" if status in ("failed", "refused") else status
