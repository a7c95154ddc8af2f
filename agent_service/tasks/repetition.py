"""Notices an agent that goes round in circles."""

import re
from collections import Counter, deque
from collections.abc import Sequence

from agent_service.model.protocol import ToolCall

WINDOW_TURNS = 30
WARN_AT_REPEATS = 4
STOP_AT_REPEATS = 10
COMPARED_END_CHARS = 3000

_NOISE = re.compile(r"\b(?:\d+\.\d+|\d+ ?ms\b|0x[0-9a-f]+|pytest-\d+)|\d\d:\d\d:\d\d(?:[.,]\d+)?")
_CUT = re.compile(r"\n\[\.\.\. [\d,]+ characters left out")


def without_noise(output: str) -> str:
    """Less what differs from run to run: timings, clocks, addresses and temporary folders."""
    text = _NOISE.sub("", output)
    # A long output names a new artifact each time, and the noise moves the place of its cut.
    return text[:COMPARED_END_CHARS] + text[-COMPARED_END_CHARS:] if _CUT.search(text) else text


class Repetition:
    def __init__(self) -> None:
        self._turns: deque[int] = deque(maxlen=WINDOW_TURNS)
        self._repeats: Counter[int] = Counter()
        self._failures: deque[set[int]] = deque(maxlen=WINDOW_TURNS)
        self._latest: dict[int, int] = {}
        self._warned: set[int] = set()

    def observe(
        self, calls: Sequence[ToolCall], results: Sequence[str], failures: Sequence[str]
    ) -> None:
        """Counts turns with the same calls and results, and turns with a failure in common."""
        asked = [(call.name, call.arguments) for call in calls]
        turn = hash((repr(asked), *map(without_noise, results)))
        if turn not in self._turns:
            # Running the same tests after each new edit is progress, and no circle.
            self._repeats.clear()
        self._turns.append(turn)
        self._repeats[turn] += 1
        failed = {hash(without_noise(failure)) for failure in failures if failure}
        self._failures.append(failed)
        self._latest = {mark: sum(mark in each for each in self._failures) for mark in failed}
        self._latest[turn] = self._repeats[turn]

    @property
    def needs_warning(self) -> bool:
        latest = self._latest.items()
        return any(count >= WARN_AT_REPEATS and mark not in self._warned for mark, count in latest)

    @property
    def stuck(self) -> bool:
        return any(count >= STOP_AT_REPEATS for count in self._latest.values())

    def warned(self) -> None:
        self._warned |= self._latest.keys()
