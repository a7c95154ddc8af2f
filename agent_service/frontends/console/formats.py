"""How the pages write numbers and times. These are the templates' filters."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from agent_service.frontends.console.text import literal, one_line, plain, prose


def usd(amount: float) -> str:
    """A task often costs less than a cent, which must not read as nothing."""
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:.4f}" if 0 < amount < 0.01 else f"${amount:,.2f}"


def count(number: float) -> str:
    return f"{number:,.0f}"


def compact(number: float) -> str:
    return "".join(_scaled(number, 1000, ("", "k", "M", "B", "T")))


def size(number: float) -> str:
    return " ".join(_scaled(number, 1024, ("B", "KiB", "MiB", "GiB", "TiB")))


def duration(length: float | timedelta) -> str:
    seconds = length.total_seconds() if isinstance(length, timedelta) else length
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{round(seconds, 1):g} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "min")] if hours else [(minutes, "min"), (seconds, "s")]
    return " ".join(f"{amount:,} {unit}" for amount, unit in parts if amount)


def _scaled(number: float, step: int, units: tuple[str, ...]) -> tuple[str, str]:
    power = 0
    while round(number) >= step and power < len(units) - 1:
        number, power = number / step, power + 1
    return f"{round(number, 1 if number < 100 else 0):g}", units[power]


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (usd, count, compact, size, duration, literal, one_line, prose, plain)
}
