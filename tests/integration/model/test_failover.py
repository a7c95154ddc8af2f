import asyncio
import socket
import time
from email.utils import formatdate

import pytest
import structlog

from agent_service.model.breaker import Breaker
from agent_service.model.failures import CallError, Reason, retry_after_seconds
from agent_service.model.protocol import ModelError, Retry
from agent_service.settings.model import ModelSettings
from tests.integration.model.support import (
    FALLBACK,
    OK,
    PRIMARY,
    always,
    ask,
    asked,
    chunk,
    request,
    sse,
)
from tests.support.services import eventually
from workcell.testing import ScriptedModel


@pytest.fixture
def waits(monkeypatch):
    """The waits between retries, which are recorded rather than taken."""
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr("agent_service.model.retrying.sleep", sleep)
    return taken


@pytest.mark.parametrize("fault", [500, 502, 503, 529, 408, 429, "reset", "eof", "error", "empty"])
async def test_two_retries_then_the_fallback_at_once(server, connect, waits, fault):
    server.script("", [{"text": "a reply that comes in several pieces"}])
    server.set_outage(PRIMARY, fault)
    outcome = await ask(await connect(model_retry_seconds=1))
    assert asked(server) == [PRIMARY] * 3 + [FALLBACK]
    assert [retry.next_model for retry in outcome.retries] == [PRIMARY, PRIMARY, FALLBACK]
    assert [retry.wait_seconds for retry in outcome.retries] == [*waits, 0]
    assert 1 < waits[0] <= 1.2 and 2 < waits[1] <= 2.4
    assert (outcome.model, outcome.shown) == (FALLBACK, outcome.text)


async def test_three_retries_with_no_fallback(server, connect, waits):
    server.script("", [always({"status": 503})])
    with pytest.raises(ModelError) as caught:
        await ask(await connect(model_retry_seconds=1, fallback_model=""))
    assert (caught.value.reason, len(server.requests)) == ("MODEL_UNAVAILABLE", 4)
    assert [int(wait) for wait in waits] == [1, 2, 4]


async def test_both_causes_are_given_and_every_attempt_is_paid_once(server, models):
    server.script("", [OK])
    for model, cause in ((PRIMARY, "first cause"), (FALLBACK, "second cause")):
        usage = {"prompt_tokens": 1, "cost": 1}
        server.set_outage(model, {"kind": "error", "message": cause, "usage": usage})
    spent = 0
    with pytest.raises(ModelError, match=f"{PRIMARY}.*first cause.*{FALLBACK}.*second") as caught:
        async for event in models.stream(request()):
            spent += event.usage.cost_usd if isinstance(event, Retry) else 0
    assert asked(server) == [PRIMARY] * 3 + [FALLBACK] * 2
    assert (caught.value.reason, spent + caught.value.usage.cost_usd) == ("BOTH_MODELS_FAILED", 5)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"status": 400}, [PRIMARY, FALLBACK]),
        ({"status": 402}, [PRIMARY, FALLBACK]),
        ({"status": 401}, [PRIMARY]),
        ({"status": 403, "message": "flagged"}, [PRIMARY]),
        ({"status": 403, "message": "not in your region"}, [PRIMARY, FALLBACK]),
        ({"status": 400, "metadata": {"error_type": "content_policy_violation"}}, [PRIMARY]),
    ],
)
async def test_what_would_fail_again_is_not_repeated(server, models, fault, expected):
    server.script("", [always(fault)])
    with pytest.raises(ModelError):
        await ask(models)
    assert asked(server) == expected


@pytest.mark.parametrize(("seconds", "fallback"), [(3, None), (60, "")])
async def test_retry_after_is_honoured(server, models, waits, seconds, fallback):
    server.script("", [{"faults": [{"status": 429, "retry_after": seconds}], **OK}])
    assert (await ask(models, fallback=fallback)).model == PRIMARY
    assert seconds <= waits[0] <= seconds * 1.2


async def test_a_long_retry_after_sends_everyone_to_the_fallback(server, models, waits):
    server.script("", [{"faults": [{"status": 429, "retry_after": 30}], **OK}])
    await ask(models)
    await ask(models)
    assert (asked(server), waits) == ([PRIMARY, FALLBACK, FALLBACK], [])


async def test_a_retry_after_keeps_the_primarys_waits_under_the_bound(server, connect, waits):
    server.script("", [{"faults": [{"status": 429, "retry_after": 3}, 503], **OK}])
    assert (await ask(await connect(model_retry_seconds=1))).model == FALLBACK
    assert sum(waits) < 4


async def test_an_hour_is_not_waited_for(server, models, waits):
    server.script("", [always({"status": 429, "retry_after": 3600})])
    with pytest.raises(ModelError) as caught:
        await ask(models, fallback="")
    assert (caught.value.reason, waits) == ("MODEL_RATE_LIMITED", [])


def test_retry_after_may_be_a_date_or_nonsense():
    assert 500 < retry_after_seconds({"retry-after": formatdate(time.time() + 600)}) <= 600
    assert {retry_after_seconds({"retry-after": text}) for text in ("nan", "-1", "")} == {None}


async def test_the_first_event_may_take_longer_than_a_stall(server, connect):
    server.script("", [{"delay_seconds": 0.8, **OK}])
    outcome = await ask(await connect(model_stall_seconds=0.5, model_first_event_seconds=60))
    assert outcome.retries == []


async def test_a_silent_server_is_a_stall(server, connect):
    server.script("", [lambda body: {"delay_seconds": 60 * (body["model"] == PRIMARY), **OK}])
    outcome = await ask(await connect(model_first_event_seconds=1))
    assert [(retry.next_model, retry.wait_seconds) for retry in outcome.retries] == [(FALLBACK, 0)]


async def test_the_fallback_has_its_own_endpoint_and_key(server, connect):
    async with ScriptedModel(api_key="second-key") as second:
        second.script("", [OK])
        server.script("", [always({"status": 401})])
        settings = {"model_api_key": "first-key", "fallback_base_url": second.base_url}
        await ask(await connect(fallback_api_key="second-key", **settings))
        assert (asked(server), asked(second)) == ([PRIMARY], [FALLBACK])
        settings["model_api_key"] = "second-key"  # it must stay at the primary's endpoint
        with pytest.raises(ModelError, match=r"WORKCELL_MODEL_API_KEY.*WORKCELL_FALLBACK_API_KEY"):
            await ask(await connect(**settings))


async def test_a_primary_that_refuses_connections(server, connect):
    server.script("", [OK])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        outcome = await ask(await connect(model_base_url=url, fallback_base_url=server.base_url))
    assert (outcome.model, len(outcome.retries)) == (FALLBACK, 3)


async def test_the_breaker_is_shared_and_closes_when_the_primary_is_back(server, connect):
    server.script("", [OK])
    server.set_outage(PRIMARY, 503)
    models = await connect()
    await ask(models, session_id="one")
    assert (await ask(models, session_id="two")).retries == []
    assert asked(server) == [PRIMARY] * 3 + [FALLBACK] * 2

    models = await connect(model_breaker_open_seconds=0.001, model_breaker_trial_seconds=0.001)
    await ask(models)
    await asyncio.sleep(0.002)
    assert len((await ask(models)).retries) == 1  # the trial is one call
    server.set_outage(PRIMARY, None)
    await asyncio.sleep(0.002)
    assert (await ask(models)).model == PRIMARY


async def test_an_open_breaker_fails_no_task_that_the_primary_could_serve(server, models):
    server.script("", [{"faults": [{"status": 503, "times": 3}], **OK}])
    await ask(models)
    server.set_outage(FALLBACK, 503)
    assert (await ask(models)).model == PRIMARY


@pytest.mark.parametrize(
    "fault", [400, 404, 422, 500, "empty", {"kind": "raw", "body": sse(chunk("error"))}]
)
async def test_one_tasks_bad_request_trips_nothing_for_others(server, models, fault):
    server.script("", [OK])
    server.set_outage(PRIMARY, fault)
    for _ in range(4):
        await ask(models, session_id="bad")
    server.set_outage(PRIMARY, None)
    assert (await ask(models, session_id="good")).model == PRIMARY


def test_the_breakers_timetable():
    now = 0
    breaker, error = Breaker(ModelSettings(), lambda: now), CallError(Reason.UNAVAILABLE, "", 500)
    for session in "ab":
        breaker.failed(session, error)
    breaker.succeeded()
    for session in "abc":
        assert breaker.admit(session)
        breaker.failed(session, error)
    trials = []
    for now in range(450):
        for session in "de":
            if breaker.admit(session):
                trials.append(now)
                breaker.failed(session, error)
    assert trials == [300, 360, 420]
    breaker.succeeded()
    assert breaker.admit("d") and breaker.admit("e")


async def test_cancelling_hangs_up_and_frees_the_slot(server, connect):
    server.script("", [{"faults": ["stall"], **OK}])
    models = await connect(model_max_concurrency=1)
    call = asyncio.create_task(ask(models))
    await eventually(lambda: server.requests)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    abandoned = models.stream(request())
    await anext(abandoned)
    await abandoned.aclose()
    assert (await ask(models)).retries == []


async def test_errors_and_log_lines_hold_no_key(server, connect):
    key, other = "my-own-provider-key", "sk-" + "a" * 30
    server.script("", [always({"status": 401, "message": f"bad\x1b[2J key {key}\n{other}"})])
    models = await connect(model_api_key=key)
    with structlog.testing.capture_logs() as lines, pytest.raises(ModelError) as caught:
        await ask(models)
    assert "bad[2J key [secret] [secret]" in str(caught.value)
    assert lines and key not in repr([lines, caught.value])
