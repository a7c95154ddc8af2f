"""The recent calls to each model, in one process and over several."""

from types import SimpleNamespace

from agent_service.model.breaker import Breaker
from agent_service.model.health import WINDOW_MINUTES, RecentCalls, merge_health
from agent_service.settings.model import ModelSettings
from workcell.agent import v1 as pb


def test_old_calls_are_forgotten_and_a_default_model_stays():
    clock, breaker = SimpleNamespace(now=6000), Breaker(ModelSettings())
    calls = RecentCalls(lambda: clock.now)
    for name in ("default", "other"):
        calls.note(name, breaker, 9, "MODEL_STALLED")
    assert [each.failed_calls for each in calls.describe(["default"])] == [1, 1]

    clock.now += WINDOW_MINUTES * 60

    idle = pb.ModelHealth(name="default", breaker=pb.BREAKER_STATE_CLOSED)
    assert calls.describe(["default"]) == [idle]


def test_replicas_add_up_and_the_worst_breaker_shows():
    well, ill = RecentCalls(), RecentCalls()
    closed, paused = Breaker(ModelSettings()), Breaker(ModelSettings())
    paused.pause(20)
    for seconds in (1, 2):
        well.note("model", closed, seconds, "")
    ill.note("model", paused, 6, "")
    ill.note("model", paused, 99, "MODEL_RATE_LIMITED")

    (model,) = merge_health([*well.describe([]), *ill.describe([])])

    assert (model.calls, model.failed_calls, model.mean_duration.seconds) == (4, 1, 3)
    assert (model.breaker, model.open_replicas) == (pb.BREAKER_STATE_OPEN, 1)
    assert model.last_error_reason == "MODEL_RATE_LIMITED" and model.HasField("next_trial_time")
