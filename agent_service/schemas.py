"""Callers' JSON Schemas.

A schema is a small program: a pattern or a nest of combinators can run for years, and a thread
can't be stopped. So they are judged in a worker process, which dies if a job takes too long.
"""

import contextlib
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from agent_service.proto_values import MAX_JSON_DEPTH
from workcell._server.offloading import offload
from workcell.errors import InvalidArgumentError, WorkcellError

MAX_SCHEMA_BYTES = 64 * 1024
MAX_WORKERS = 4
TOO_COSTLY = "Checking against the schema took too long. Simplify its patterns and combinators."

_WORKER = Path(__file__).with_name("schema_worker.py")
_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*\r?$", re.MULTILINE)
_threads = ThreadPoolExecutor(MAX_WORKERS, "schemas")
_own = threading.local()


async def check_schema(schema: dict[str, Any], what: str) -> None:
    if len(await offload(json.dumps, schema)) > MAX_SCHEMA_BYTES:
        problems = [f"It is over {MAX_SCHEMA_BYTES} bytes. Make it smaller."]
    else:
        problems = await offload(_judge, schema, {})
    if problems:
        raise InvalidArgumentError("INVALID_SCHEMA", f"{what} is not usable. {problems[0]}")


async def violations(schema: dict[str, Any], value: Any) -> list[str]:
    """How the value fails a schema that has passed `check_schema`; empty if it conforms."""
    return await offload(_judge, schema, {"value": value})


def parse_json_answer(text: str) -> Any:
    """The JSON in an answer, bare or in one code fence. Raises ValueError."""
    parts = _FENCE.split(text)
    return load_json(parts[1] if len(parts) == 3 else text)


def load_json(text: str) -> Any:
    """Raises ValueError, also for JSON that a protobuf Struct could not carry to a caller."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    _check_sendable(value, MAX_JSON_DEPTH)
    return value


def _check_sendable(value: Any, depth: int) -> None:
    if depth < 0:
        raise ValueError("it is nested too deeply")
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_sendable(item, depth - 1)
    elif isinstance(value, str):
        value.encode()  # refuses half of a surrogate pair
    elif isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise ValueError("a number is out of range")


def _judge(schema: dict[str, Any], job: dict[str, Any]) -> list[str]:
    """It is called in the tenant's own thread, so no tenant has more than one of the workers."""
    return _threads.submit(_ask_worker, job | {"schema": schema}).result()


def _ask_worker(job: dict[str, Any]) -> list[str]:
    """Each thread keeps a worker, since starting one takes a hundred times as long as a check."""
    worker: subprocess.Popen[bytes] | None = getattr(_own, "worker", None)
    if not worker or worker.poll() is not None:
        pipe, command = subprocess.PIPE, [sys.executable, "-P", str(_WORKER)]
        # In a session of its own, Ctrl-C passes it by. It ends when its input closes.
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        _own.worker = worker
    assert worker.stdin and worker.stdout
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(json.dumps(job).encode() + b"\n")
        worker.stdin.flush()
    if answer := worker.stdout.readline():
        return list(json.loads(answer))
    worker.communicate()
    if worker.returncode != -signal.SIGPROF:
        raise WorkcellError("INTERNAL", f"The schema checker ended with {worker.returncode}.")
    return [TOO_COSTLY]
