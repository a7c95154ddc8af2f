"""The provider bills for a call that is stopped midway, so it counts."""

import pytest

from tests.integration.tenants.support import sql
from tests.support.stack import DONE, refusal

ENDLESS = {"text": "word " * 2000, "faults": [{"kind": "stall", "after_events": 150}]}


async def test_cancelling_in_the_middle_of_a_call_is_no_way_round_the_daily_limit(
    frontend, operator
):
    agent = (await operator.tenant("quitter")).agent
    task = agent.start([ENDLESS])
    await task.until("text_delta")
    await agent.rpc("CancelTask", task_id=task.id)
    usage = (await task.finish()).result.usage

    assert task.result.error.reason == "CANCELLED"
    assert usage.prompt_tokens > 500 and usage.completion_tokens and usage.cost_usd > 0.001
    spent = sql(frontend.agent, "SELECT usd FROM accounts WHERE tenant = 'quitter'")
    assert spent == [(pytest.approx(usage.cost_usd),)]
    assert (await refusal(agent.run([DONE]))).reason == "TENANT_DAILY_USD"


async def test_a_call_that_outlasts_the_tasks_time_counts_too(stack):
    task = await stack.run([ENDLESS], budget={"max_duration": {"seconds": 2}})

    assert task.result.error.reason == "MAX_DURATION"
    assert task.result.usage.cost_usd == task.of("model_retry")[0].usage.cost_usd > 0
