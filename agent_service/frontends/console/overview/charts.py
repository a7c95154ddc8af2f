"""The geometry of a chart of stacked bars. It is in percent, so the chart fits any width."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date

MAX_SERIES = 6
MAX_INTERVALS = 4
MAX_DAY_LABELS = 5
OTHERS = "All others"

Point = tuple[date, str, float]
"""A day, a series and a value."""


@dataclass(frozen=True)
class Piece:
    series: int
    value: float
    top: float
    height: float


@dataclass(frozen=True)
class Bar:
    day: date
    left: float
    width: float
    pieces: list[Piece]
    is_labelled: bool


@dataclass(frozen=True)
class Chart:
    series: list[str]
    bars: list[Bar]
    ticks: list[tuple[float, float]]
    """Each one's value, and its distance from the top."""


def stacked_bars(
    days: Sequence[date], points: Iterable[Point], units: Sequence[float] = (1,)
) -> Chart | None:
    """None if there is nothing to draw. Ticks are round in the largest of `units` that fits."""
    if not (points := [point for point in points if point[2] > 0]):
        return None
    series = _largest_series(points)
    values: dict[date, list[float]] = {day: [0] * len(series) for day in days}
    for day, name, value in points:
        values[day][series.index(name) if name in series else -1] += value
    ticks = _ticks(max(map(sum, values.values())), units)
    width, spacing = 100 / len(days), math.ceil(len(days) / MAX_DAY_LABELS)
    bars = [
        Bar(day, n * width, width, _stack(values[day], ticks[-1]), n % spacing == spacing // 2)
        for n, day in enumerate(days)
    ]
    return Chart(series, bars, [(tick, 100 - 100 * tick / ticks[-1]) for tick in ticks])


def _largest_series(points: list[Point]) -> list[str]:
    totals: Counter[str] = Counter()
    for _, name, value in points:
        totals[name] += value  # type: ignore[assignment]
    names = [name for name, _ in totals.most_common()]
    return names if len(names) <= MAX_SERIES else [*names[: MAX_SERIES - 1], OTHERS]


def _stack(values: list[float], full: float) -> list[Piece]:
    pieces, top = [], 100.0
    for series, value in enumerate(values):
        if value:
            top -= (height := 100 * value / full)
            pieces.append(Piece(series, value, top, height))
    return pieces


def _ticks(highest: float, units: Sequence[float]) -> list[float]:
    """From 0 to at least the highest value, in steps that are never finer than the first unit."""
    least = max(highest / MAX_INTERVALS, units[0])
    unit = max(each for each in units if each <= least)
    power = unit * 10 ** math.floor(math.log10(least / unit))
    step = next(power * n for n in (1, 2, 5, 10) if power * n >= least)
    # Time reads better in steps of an hour than of 50 minutes.
    step = min((each for each in units if step <= each < 2 * step), default=step)
    return [step * n for n in range(math.ceil(highest / step) + 1)]
