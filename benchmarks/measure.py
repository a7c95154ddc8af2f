"""What every benchmark uses."""

import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    measure: str
    value: str
    target: str = ""
    is_met: bool | None = None


async def seconds(action: Awaitable[object]) -> float:
    started = time.perf_counter()
    await action
    return time.perf_counter() - started


async def median_seconds(action: Callable[[], Awaitable[object]], runs: int) -> float:
    return statistics.median([await seconds(action()) for _ in range(runs)])


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.{0 if seconds > 0.02 else 1}f} ms"


def mib(size: float) -> str:
    return f"{size / 2**20:.1f} MiB"
