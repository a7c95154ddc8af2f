"""Callers' JSON Schemas.

A schema is a small program: a pattern or a nest of combinators can run for years. So they are
judged in isolation.
"""

import json
import re
import sys
from typing import Any

from agent_service.isolation import TooCostlyError, run_isolated
from agent_service.proto_values import MAX_JSON_DEPTH
from workcell._server.offloading import offload
from workcell.errors import InvalidArgumentError

MAX_SCHEMA_BYTES = 64 * 1024
MAX_CPU_SECONDS = 1
TOO_COSTLY = "Checking against the schema took too long. Simplify its patterns and combinators."

_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*\r?$", re.MULTILINE)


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
    from agent_service.schema_problems import problems_in  # slow to import, and seldom needed

    try:
        return run_isolated(MAX_CPU_SECONDS, problems_in, json.dumps(job | {"schema": schema}))
    except TooCostlyError:
        return [TOO_COSTLY]
