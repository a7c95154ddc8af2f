"""`workcell batch`."""

import argparse
import asyncio
import fcntl
import hashlib
import json
import os
import uuid
from collections import Counter, defaultdict
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from agent_service.api.validation import validate
from agent_service.frontends.json_format import from_json
from workcell._client.client import Client
from workcell._client.launcher import agent_client
from workcell.agent import v1 as pb
from workcell.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnauthenticatedError,
    UnavailableError,
    WorkcellError,
)
from workcell_cli import patches
from workcell_cli.arguments import FAILED, INTERRUPTED, Parser, positive
from workcell_cli.display import never_began, status_name
from workcell_cli.following import Follower
from workcell_cli.signals import Stop, run_command
from workcell_cli.task_options import PRIVATE_UNLESS_NAMED
from workcell_cli.terminal import literal, notify

DESCRIPTION = """\
Runs a file with one task a line: a RunTask request in JSON, whose workspace may
also be the path of a folder. A rerun skips the tasks that have finished."""


@dataclass(frozen=True)
class Job:
    line: int
    # From the content, so that adding, moving or re-spacing lines reruns nothing.
    key: str
    request: pb.RunTaskRequest
    folder: Path | None


async def read_jobs(path: Path) -> list[Job]:
    try:
        text = await asyncio.to_thread(path.read_text, encoding="utf-8-sig")
    except OSError as error:
        raise InvalidArgumentError("BAD_BATCH", f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidArgumentError("BAD_BATCH", f"{path} is not UTF-8. Save it so.") from None
    jobs = []
    copies: Counter[str] = Counter()
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]
            copies[digest] += 1
            jobs.append(Job(number, f"{digest}-{copies[digest]}", *_parse(fields, path.parent)))
            await validate(jobs[-1].request)
        except (WorkcellError, ValueError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            if isinstance(error, json.JSONDecodeError):
                cause = f"not JSON at column {error.colno} ({error.msg}). Give one object a line."
            raise InvalidArgumentError("BAD_BATCH", f"{path}, line {number}: {cause}") from None
    if not jobs:
        raise InvalidArgumentError(
            "BAD_BATCH", f'{path} has no tasks. Give a {{"goal": …}} a line.'
        )
    return jobs


def _parse(fields: Any, base: Path) -> tuple[pb.RunTaskRequest, Path | None]:
    if not isinstance(fields, dict):
        raise ValueError('a task is an object, such as {"goal": "Fix the tests"}.')
    folder = None
    if isinstance(fields.get("workspace"), str):
        folder = base / fields.pop("workspace")
        if not folder.is_dir():
            raise ValueError(f"the workspace {folder} is not a folder.")
    return from_json(pb.RunTaskRequest, fields), folder


class Results:
    """One JSON object a line, appended as each task ends."""

    def __init__(self, path: Path) -> None:
        self.statuses: defaultdict[str, list[str]] = defaultdict(list)
        is_new = not path.exists()
        try:
            self._file = path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = "another batch is using it" if isinstance(error, BlockingIOError) else error
            raise FailedPreconditionError(
                "BAD_OUTPUT", f"Can't write {path}: {cause}. Name another file with --output."
            ) from None
        self._id_path = path.with_name(f".{path.name}.id")
        if is_new:
            self._id_path.unlink(missing_ok=True)
        self._file.seek(0)
        line = b"\n"
        for line in self._file:
            with suppress(ValueError, KeyError, TypeError):  # torn by a crash: its task runs again
                record = json.loads(line)
                self.statuses[record["key"]].append(record["status"])
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def close(self) -> None:
        self._file.close()

    def request_id(self, job: Job) -> str:
        """Stays the same until the job has a result, so a rerun attaches to its task."""
        if not self._id_path.exists():
            self._id_path.write_text(uuid.uuid4().hex[:16])
        return f"{self._id_path.read_text()}-{job.key}-{len(self.statuses[job.key])}"

    def add(self, job: Job, status: str, **details: Any) -> None:
        record = {"line": job.line, "key": job.key, "status": status, **details}
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())
        self.statuses[job.key].append(status)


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
        last = await Follower(client, stop).follow(events)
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
