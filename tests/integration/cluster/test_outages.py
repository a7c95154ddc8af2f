"""PostgreSQL or Temporal is away, or Temporal comes back empty."""

import asyncio

import pytest
from temporalio.client import WorkflowExecutionStatus

from tests.integration.cluster.support import ASK, ASKS, GATED, open_gates, states
from tests.support.services import eventually
from tests.support.stack import DONE, bash, refusal
from workcell.errors import UnavailableError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("away", ["postgres", "temporal"])
async def test_tasks_pause_while_a_server_is_away(cluster, away):
    one, two = cluster.replicas
    running, waiting = one.start([bash(GATED), DONE]), two.start(ASKS, **ASK)
    _, needed = await asyncio.gather(running.until("tool_output"), waiting.until("input_needed"))

    await getattr(cluster, away).crash()
    await asyncio.gather(*map(open_gates, cluster.replicas))
    refused = await refusal(one.run([DONE]))
    if away == "temporal":
        await waiting.answer(needed, output="7")
    await getattr(cluster, away).start()
    await eventually(cluster.is_serving)
    if away == "postgres":
        await waiting.answer(needed, output="7")
    for task in (running, waiting):
        task.reconnect()
        (await task.finish()).assert_succeeded()

    assert isinstance(refused, UnavailableError) and "password" not in refused.message
    assert running.result.trace[0].output == "waiting\nran" and states(running) == ["READY"]


async def test_a_replica_stops_without_temporal_and_gives_it_back_what_it_lost(cluster):
    one, two = cluster.replicas
    running = two.start([bash(GATED), DONE])
    await running.until("tool_output")
    timing, task = {"cron": "0 0 1 1 *"}, {"goal": "Next year."}
    made = (await one.rpc("CreateSchedule", timing=timing, task=task)).schedule

    await cluster.temporal.crash()
    assert await asyncio.gather(one.agent.stop(), two.agent.stop()) == [0, 0]
    cluster.temporal.forget_everything()
    await cluster.temporal.start()
    await cluster.revive()
    await asyncio.gather(*map(open_gates, cluster.replicas))
    running.reconnect()

    async def is_back():
        return made in (await two.rpc("ListSchedules")).schedules

    assert (await running.finish()).assert_succeeded().result.trace[0].output == "waiting\nran"
    assert made.HasField("next_run_time") and await eventually(is_back)
    await two.rpc("DeleteSchedule", schedule_id=made.id)


async def test_one_replica_at_a_time_looks_for_what_temporal_lacks(cluster):
    waiting = cluster.replicas[0].start(ASKS, **ASK)
    needed = await waiting.until("input_needed")
    await cluster.temporal.client.get_workflow_handle(waiting.id).terminate()

    await cluster.replicas[1].agent.stop()
    await cluster.revive()

    async def is_back():
        described = await cluster.temporal.client.get_workflow_handle(waiting.id).describe()
        return described.status == WorkflowExecutionStatus.RUNNING and described.task_queue

    queue = await eventually(is_back)
    query = f"WorkflowType = 'restore' AND TaskQueue = '{queue}' AND ExecutionStatus = 'Running'"

    async def is_alone():
        return (await cluster.temporal.client.count_workflows(query)).count == 1

    await eventually(is_alone)
    await waiting.answer(needed, output="7")
    (await waiting.finish()).assert_succeeded()
