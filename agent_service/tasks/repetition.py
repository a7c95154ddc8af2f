"""Notices an agent that goes round in circles."""

import re
from collections import Counter, deque
from collections.abc import Sequence

from agent_service.model.protocol import ToolCall

WINDOW_TURNS = 30
WARN_AT_REPEATS = 4
STOP_AT_REPEATS = 10

# Timings and addresses differ from run to run of the same failure.
_NOISE = re.compile(r"\b(?:\d+\.\d+|0x[0-9a-f]+)")


class Repetition:
    def __init__(self) -> None:
        self._recent: deque[set[int]] = deque(maxlen=WINDOW_TURNS)
        self._warned: set[int] = set()

    def observe(
        self, calls: Sequence[ToolCall], results: Sequence[str], failures: Sequence[str]
    ) -> None:
        """A turn repeats another with the same calls and results, or with one failure in common."""
        turn = [(call.name, call.arguments) for call in calls], _NOISE.sub("", "\n".join(results))
        self._recent.append(
            {hash(repr(turn)), *(hash(_NOISE.sub("", failure)) for failure in failures if failure)}
        )

    def _counts(self) -> dict[int, int]:
        seen = Counter(mark for turn in self._recent for mark in turn)
        return {mark: seen[mark] for mark in self._recent[-1]} if self._recent else {}

    @property
    def needs_warning(self) -> bool:
        counts = self._counts()
        return any(n >= WARN_AT_REPEATS and mark not in self._warned for mark, n in counts.items())

    @property
    def stuck(self) -> bool:
        return any(n >= STOP_AT_REPEATS for n in self._counts().values())

    def warned(self) -> None:
        self._warned |= self._counts().keys()
