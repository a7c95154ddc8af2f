"""A run that keeps breaking, as on database errors, is never left for the next start."""

import asyncio
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from agent_service.dispatch import local as dispatch
from agent_service.settings import AgentSettings


@pytest.mark.parametrize(("waits", "failures"), [((0, 0), 20), ((3600,), 1)])
async def test_it_goes_on_after_any_number_of_errors_or_when_woken(monkeypatch, waits, failures):
    runs, ended = [], {"broken": asyncio.Event(), "next": asyncio.Event()}

    async def work_on(_, task_id):
        runs.append(task_id)
        if task_id == "broken" and runs.count(task_id) <= failures:
            raise OSError("disk I/O error")
        ended[task_id].set()

    monkeypatch.setattr(dispatch, "work_on", work_on)
    monkeypatch.setattr(dispatch, "RETRY_WAITS_SECONDS", waits)
    settings = AgentSettings(max_running_tasks=1)
    dispatcher = dispatch.LocalDispatcher(SimpleNamespace(settings=settings))
    with capture_logs() as logged:
        async with asyncio.timeout(5):
            for task_id in ended:
                async with dispatcher.admitting(task_id, "acme"):
                    pass
            await ended["next"].wait()
            await dispatcher.wake("broken", cancelled=True)
            await ended["broken"].wait()
    assert [each["event"] for each in logged] == ["run_failed"] * failures
