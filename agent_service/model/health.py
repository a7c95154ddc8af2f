"""How recent calls to each model went, in this process and over a cluster."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from agent_service.model.breaker import MAX_BREAKERS, Breaker
from agent_service.proto_values import duration
from workcell.agent import v1 as pb

WINDOW_MINUTES = 15


@dataclass
class _Minute:
    number: int
    answered: int = 0
    failed: int = 0
    answering_seconds: float = 0


@dataclass
class _History:
    minutes: deque[_Minute] = field(default_factory=lambda: deque(maxlen=WINDOW_MINUTES))
    last_error: tuple[str, float] = ("", 0)


class RecentCalls:
    """One history for each breaker, which stands for a model at an endpoint."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._oldest_first: dict[tuple[str, Breaker], _History] = {}

    def note(self, name: str, breaker: Breaker, seconds: float, error_reason: str) -> None:
        history = self._oldest_first.pop((name, breaker), None) or _History()
        self._oldest_first[name, breaker] = history
        if len(self._oldest_first) > MAX_BREAKERS:
            del self._oldest_first[next(iter(self._oldest_first))]
        now = self._clock()
        if not history.minutes or history.minutes[-1].number != now // 60:
            history.minutes.append(_Minute(int(now // 60)))
        minute = history.minutes[-1]
        if error_reason:
            minute.failed += 1
            history.last_error = error_reason, now
        else:
            minute.answered += 1
            minute.answering_seconds += seconds

    def describe(self, defaults: Iterable[str]) -> list[pb.ModelHealth]:
        """The default models are described even if they have not been called lately."""
        defaults = list(defaults)
        parts = [pb.ModelHealth(name=name) for name in defaults]
        parts += (each for each in self._histories() if each.calls or each.name in defaults)
        models = merge_health(parts)
        for model in models:
            model.open_replicas = min(model.open_replicas, 1)
        return models

    def _histories(self) -> Iterator[pb.ModelHealth]:
        first_minute = self._clock() // 60 - WINDOW_MINUTES + 1
        for (name, breaker), history in self._oldest_first.items():
            recent = [minute for minute in history.minutes if minute.number >= first_minute]
            answered, failed = sum(m.answered for m in recent), sum(m.failed for m in recent)
            model = pb.ModelHealth(name=name, calls=answered + failed, failed_calls=failed)
            show_breaker(model, breaker)
            model.open_replicas = int(model.breaker != pb.BREAKER_STATE_CLOSED)
            if answered:
                seconds = sum(minute.answering_seconds for minute in recent)
                model.mean_duration.CopyFrom(duration(seconds / answered))
            if failed:
                model.last_error_reason = history.last_error[0]
                model.last_error_time.FromMicroseconds(int(history.last_error[1] * 1e6))
            yield model


def show_breaker(model: pb.Model | pb.ModelHealth, breaker: Breaker | None) -> None:
    model.breaker = pb.BREAKER_STATE_CLOSED
    if breaker and (wait := breaker.seconds_to_trial()) is not None:
        model.breaker = pb.BREAKER_STATE_OPEN if wait else pb.BREAKER_STATE_HALF_OPEN
        if wait:
            model.next_trial_time.FromMicroseconds(int((time.time() + wait) * 1e6))


def merge_health(parts: Iterable[pb.ModelHealth]) -> list[pb.ModelHealth]:
    """One for each name, in order of name."""
    by_name: dict[str, list[pb.ModelHealth]] = {}
    for part in parts:
        by_name.setdefault(part.name, []).append(part)
    return [_merged(by_name[name]) for name in sorted(by_name)]


def _merged(parts: list[pb.ModelHealth]) -> pb.ModelHealth:
    states = {part.breaker for part in parts}
    trials = (part.next_trial_time for part in parts if part.HasField("next_trial_time"))
    latest = max(parts, key=lambda part: part.last_error_time.ToNanoseconds())
    model = pb.ModelHealth(
        name=parts[0].name,
        breaker=next(
            (
                each
                for each in (pb.BREAKER_STATE_OPEN, pb.BREAKER_STATE_HALF_OPEN)
                if each in states
            ),
            pb.BREAKER_STATE_CLOSED,
        ),
        next_trial_time=min(trials, key=lambda each: each.ToNanoseconds(), default=None),
        open_replicas=sum(part.open_replicas for part in parts),
        calls=sum(part.calls for part in parts),
        failed_calls=sum(part.failed_calls for part in parts),
        last_error_reason=latest.last_error_reason,
        last_error_time=latest.last_error_time if latest.last_error_reason else None,
    )
    if answered := model.calls - model.failed_calls:
        total = sum(p.mean_duration.ToNanoseconds() * (p.calls - p.failed_calls) for p in parts)
        model.mean_duration.FromNanoseconds(total // answered)
    return model
