"""The tasks of a batch, and the file of results that lets a rerun skip the finished ones."""

import asyncio
import fcntl
import hashlib
import json
import os
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_service.api.validation import validate
from agent_service.frontends.json_format import from_json
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, InvalidArgumentError, WorkcellError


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
