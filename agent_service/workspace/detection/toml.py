"""Parses TOML in isolation, since tomllib takes a gigabyte for one dotted key of 32 kB."""

import tomllib
from typing import Any

from agent_service.isolation import TooCostlyError, run_isolated

MAX_CPU_SECONDS = 5


def parse_toml(text: str) -> dict[str, Any] | None:
    """None if it is malformed, or too costly to parse."""
    try:
        return run_isolated(MAX_CPU_SECONDS, _parsed, text)
    except TooCostlyError:
        return None


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        return tomllib.loads(text)
    except ValueError:
        return None
