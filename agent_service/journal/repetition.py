"""Notices an agent that keeps repeating itself."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

from agent_service.model.protocol import ToolCall

WINDOW_TURNS = 30
WARN_AT_REPEATS = 4
STOP_AT_REPEATS = 10
COMPARED_END_CHARS = 3000

# A number is a timing only if a unit or a label says so. Any other may be a measure of progress.
_TIMING = re.compile(
    r"(?i)(?<![\w.])(?:"
    r"(?:\d+m ?)?(\d+\.\d+) ?(?:[nµμum]?s|m?secs?|(?:milli)?seconds?)\b|(\d+) ?ms\b"
    r'|(?:time|duration|elapsed|took)(?:_\w{1,8})?[ :="]{1,12}(?:\d+:)?(\d+\.\d+))'
)
_NOISE = re.compile(
    r"\b(?:0x[0-9a-f]{6,}|pytest-\d+|1\d{9}\.\d+)|\d\d:\d\d:\d\d(?:[.,]\d+)?"
    r"|\b[\d.]{1,12} ?(?:[kKMG]i?B|it|runs|assertions)/s"
)
_CUT = re.compile(r"\n\[\.\.\. [\d,]+ characters left out")


def without_noise(output: str) -> str:
    """Less what varies by run: timings, rates, clocks, addresses and temporary folders."""
    text = _TIMING.sub("", _NOISE.sub("", output))
    # A long output names a new artifact each time, and the noise moves the place of its cut.
    return text[:COMPARED_END_CHARS] + text[-COMPARED_END_CHARS:] if _CUT.search(text) else text


def _total_time(output: str) -> float:
    return sum(float("".join(found)) for found in _TIMING.findall(output))


class _Turn:
    """Its results are costly to compare, which only a turn with the same calls makes necessary."""

    def __init__(self, calls: Sequence[ToolCall], results: Sequence[str]) -> None:
        self._calls = hash(repr([(call.name, call.arguments) for call in calls]))
        self._results = results

    @cached_property
    def _outcome(self) -> int:
        return hash(tuple(map(without_noise, self._results)))

    def __hash__(self) -> int:
        return self._calls

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Turn) or self._calls != other._calls:
            return False
        return self._outcome == other._outcome


_Mark = _Turn | int
"""What may be repeated: a turn, or the hash of a failure."""


class Repetition:
    def __init__(self) -> None:
        self._turns: deque[_Turn] = deque(maxlen=WINDOW_TURNS)
        self._repeats: Counter[_Turn] = Counter()
        self._failures: deque[dict[_Mark, float]] = deque(maxlen=WINDOW_TURNS)
        self._latest: dict[_Mark, int] = {}
        self._warned: set[_Mark] = set()

    def observe(
        self, calls: Sequence[ToolCall], results: Sequence[str], failures: Sequence[str]
    ) -> None:
        """Counts turns with the same calls and results, and turns with a failure in common."""
        turn = _Turn(calls, results)
        if turn not in self._turns:
            # Running the same tests after each new edit is progress, not repetition.
            self._repeats.clear()
        self._turns.append(turn)
        self._repeats[turn] += 1
        failed: dict[_Mark, float] = {
            hash(without_noise(each)): _total_time(each) for each in failures if each
        }
        self._failures.append(failed)
        self._latest = {mark: sum(mark in each for each in self._failures) for mark in failed}
        self._latest[turn] = self._repeats[turn]

    @property
    def needs_warning(self) -> bool:
        latest = self._latest.items()
        return any(count >= WARN_AT_REPEATS and mark not in self._warned for mark, count in latest)

    @property
    def stuck(self) -> bool:
        latest = self._latest.items()
        return any(n >= STOP_AT_REPEATS and not self._is_ever_faster(mark) for mark, n in latest)

    def warned(self) -> None:
        self._warned |= self._latest.keys()

    def _is_ever_faster(self, mark: _Mark) -> bool:
        """A test of speed fails in the same words each time, and its timing is no noise."""
        times = [failed[mark] for failed in self._failures if mark in failed]
        return len(times) > 1 and all(later < earlier for earlier, later in pairwise(times))
