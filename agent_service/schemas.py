"""Callers' JSON Schemas.

A schema is a small program: a pattern or a nest of combinators can run for years, and a thread
can't be stopped. So each is judged in a process of its own, which is killed at a deadline.
"""

import asyncio
import contextlib
import json
import re
import sys
from pathlib import Path
from typing import Any

from workcell.errors import InvalidArgumentError, WorkcellError

MAX_SCHEMA_BYTES = 64 * 1024
# The worker also limits its own processor time, which a loaded machine doesn't use up.
MAX_WAIT_SECONDS = 30
MAX_WORKERS = 4
TOO_COSTLY = "Checking against the schema took too long. Simplify its patterns and combinators."

_WORKER = Path(__file__).with_name("schema_worker.py")
_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*\r?$", re.MULTILINE)
_workers = asyncio.Semaphore(MAX_WORKERS)


async def check_schema(schema: dict[str, Any], what: str) -> None:
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        problems = [f"It is over {MAX_SCHEMA_BYTES} bytes. Make it smaller."]
    else:
        problems = await _judge({"schema": whole_numbers(schema)})
    if problems:
        raise InvalidArgumentError("INVALID_SCHEMA", f"{what} is not usable. {problems[0]}")


async def violations(schema: dict[str, Any], value: Any) -> list[str]:
    """How the value fails a schema that has passed `check_schema`; empty if it conforms."""
    return await _judge({"schema": whole_numbers(schema), "value": value})


def whole_numbers(value: Any) -> Any:
    """Undoes protobuf's Struct, which makes 3 into 3.0 and gives keys in any order."""
    match value:
        case float() if value.is_integer() and abs(value) <= 2**53:
            return int(value)
        case dict():
            return {key: whole_numbers(value[key]) for key in sorted(value)}
        case list():
            return [whole_numbers(item) for item in value]
    return value


def parse_json_answer(text: str) -> Any:
    """The JSON in an answer, bare or in one code fence. Raises ValueError."""
    parts = _FENCE.split(text)
    try:
        value = json.loads(parts[1] if len(parts) == 3 else text)
        # NaN, 1e999 and lone surrogates parse, but no caller could be sent them.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


async def _judge(job: dict[str, Any]) -> list[str]:
    pipe = asyncio.subprocess.PIPE
    async with _workers:
        worker = await asyncio.create_subprocess_exec(
            sys.executable, "-P", _WORKER, stdin=pipe, stdout=pipe, stderr=pipe
        )
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                output, errors = await worker.communicate(json.dumps(job).encode())
        except TimeoutError:
            return [TOO_COSTLY]
        finally:
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
            status = await worker.wait()
    if status > 0:
        raise WorkcellError("INTERNAL", f"The schema checker failed: {errors[-500:]!r}")
    problems: list[str] = json.loads(output) if status == 0 else [TOO_COSTLY]
    return problems
