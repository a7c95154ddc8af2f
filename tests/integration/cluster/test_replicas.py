"""Any replica serves any task."""

import asyncio
import uuid
from datetime import UTC, datetime

import pytest
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

from agent_service.dispatch.cluster.workflows import work_queue
from tests.integration.cluster.support import ASK, ASKS, ENDLESS, Pause, moved
from tests.support.cluster import running_cluster
from tests.support.services import eventually
from tests.support.stack import DONE, agent_process, bash, call, refusal
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow
LISTENERS = "FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'SET%LISTEN%'"


async def test_every_replica_streams_the_same_events_live_ones_included(cluster):
    text = "Grüße 🦉 " * 3000
    pause = Pause({"text": text, **bash("head -c 300000 /dev/zero | tr '\\0' x")})
    first = cluster.replicas[0].start([pause, DONE])
    await first.until("started")
    second = cluster.replicas[1].watch(first.id)
    await second.until("started")
    pause.go.set()
    await asyncio.gather(first.finish(), second.finish())

    assert first.events == second.events
    assert "".join(delta.text for delta in first.of("text_delta")) == text + "Done."
    assert "".join(piece.text for piece in first.of("tool_output")) == "x" * 300_000


async def test_a_replica_that_does_not_run_a_task_steers_and_cancels_it(cluster):
    task = cluster.replicas[0].start([pause := Pause(), *ENDLESS])
    await asyncio.gather(task.until("started"), pause.asked.wait())
    _, other = await cluster.worker_of(task)

    await other.rpc("SendMessage", task_id=task.id, text="Use tabs.")
    pause.go.set()
    await task.until("user_message")
    await task.until("text_delta")
    await other.rpc("CancelTask", task_id=task.id)

    assert (await task.finish()).result.status == pb.TASK_STATUS_CANCELLED
    assert "Use tabs." in task.told


async def test_temporal_holds_only_ids_and_nothing_for_a_wait(cluster):
    waits = 12
    asking = [call("ask", about=f"private-{n}") for n in range(waits)]
    task = cluster.replicas[0].start([*asking, DONE], context="private", **ASK)
    needed = await task.until("input_needed")
    workflow = cluster.temporal.client.get_workflow_handle(task.id)

    await eventually(lambda: cluster.is_asleep(task))
    for number in range(1, waits):
        task.stack = cluster.replicas[number % 2]
        await task.answer(needed, output=f"private-{number}")
        needed = await task.until("input_needed")
    await task.answer(needed, output="private")
    (await task.finish()).assert_succeeded()

    await workflow.result()
    history = (await workflow.fetch_history()).events
    assert history[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert b"private" not in b"".join(event.SerializeToString() for event in history)


async def test_readers_catch_up_when_their_listening_connection_drops(cluster):
    task = cluster.replicas[0].start([pause := Pause(bash("true")), last := Pause()])
    await asyncio.gather(task.until("started"), pause.asked.wait())
    _, other = await cluster.worker_of(task)
    task = moved(task, other)

    assert len(cluster.sql(f"SELECT pg_terminate_backend(pid, 9000) {LISTENERS}")) == 2
    pause.go.set()
    await task.until("tool_result")
    await eventually(lambda: len(cluster.sql(f"SELECT pid {LISTENERS}")) == 2)
    last.go.set()

    assert (await task.finish()).of("text_delta")
    stored = [event.sequence for event in task.events if event.sequence]
    assert stored == list(range(1, task.sequence + 1))


async def test_with_no_notification_at_all_a_stream_is_whole_and_a_cancel_arrives(cluster):
    task = cluster.replicas[0].start([pause := Pause()])
    await asyncio.gather(task.until("started"), pause.asked.wait())
    worker, other = await cluster.worker_of(task)
    task = moved(task, other)
    cluster.sql("ALTER FUNCTION pg_catalog.pg_notify RENAME TO kept_notify")
    cluster.sql("CREATE FUNCTION pg_notify(text, text) RETURNS void RETURN NULL::void")
    try:
        await other.rpc("CancelTask", task_id=task.id)
        seen = await asyncio.gather(task.finish(), worker.watch(task.id).finish())
    finally:
        cluster.sql("DROP FUNCTION public.pg_notify")
        cluster.sql("ALTER FUNCTION pg_catalog.kept_notify RENAME TO pg_notify")

    assert seen[0].events == seen[1].events
    assert task.result.status == pb.TASK_STATUS_CANCELLED


async def test_workflows_end_if_their_task_is_late_and_it_still_runs_once(cluster):
    request = pb.RunTaskRequest(
        request_id=uuid.uuid4().hex, goal=cluster.replicas[0].script([DONE])
    )
    since = datetime.now(UTC).isoformat()

    async def both_have_ended():
        query = f"WorkflowType = 'task' AND StartTime > '{since}' AND ExecutionStatus = 'Completed'"
        return (await cluster.temporal.client.count_workflows(query)).count == 2

    with cluster.locked("tasks", "SHARE"):
        tasks = [replica.submit(request) for replica in cluster.replicas]
        await eventually(lambda: cluster.blocked("INSERT INTO tasks") == 2)
        await eventually(both_have_ended)
    await asyncio.gather(*(task.finish() for task in tasks))

    assert tasks[0].id == tasks[1].id and len(tasks[0].assert_succeeded().requests) == 1


async def has_priority(client, task):
    queue = work_queue((await client.get_workflow_handle(task.id).describe()).task_queue)
    asking = DescribeTaskQueueRequest(
        namespace="default",
        task_queue={"name": queue},
        task_queue_type="TASK_QUEUE_TYPE_ACTIVITY",
        report_stats=True,
    )
    described = await client.workflow_service.describe_task_queue(asking)
    return described.stats_by_priority_key[1].approximate_backlog_count


async def test_the_queue_is_shared_and_a_cancel_needs_no_slot(postgres, temporal, tmp_path):
    limits = {"WORKCELL_MAX_RUNNING_TASKS": 1, "WORKCELL_MAX_QUEUED_TASKS": 3}
    async with running_cluster(postgres, temporal, tmp_path, **limits) as cluster:
        one, two = cluster.replicas
        waiting = one.start(ASKS, **ASK)
        needed = await waiting.until("input_needed")
        running = [one.start(ENDLESS), one.start(ENDLESS)]
        await asyncio.gather(*(task.until("text_delta") for task in running))
        queued = []
        for replica in (one, two, one):
            queued.append(replica.start(ENDLESS))
            await queued[-1].until("started")

        for replica in (one, two):
            assert (await refusal(replica.run([DONE]))).reason == "QUEUE_FULL"
        await two.rpc("CancelTask", task_id=queued[0].id)
        assert (await queued[0].finish()).result.status == pb.TASK_STATUS_CANCELLED
        assert queued[0].requests == []

        await waiting.answer(needed, output="7")

        await eventually(lambda: has_priority(temporal.client, waiting))
        for task in (*queued[1:], running[0]):
            await two.rpc("CancelTask", task_id=task.id)
        (await waiting.finish()).assert_succeeded()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"WORKCELL_SECRET_KEY": "another-key"}, "WORKCELL_SECRET_KEY is not the one"),
        ({"WORKCELL_TEMPORAL_NAMESPACE": "nowhere"}, "Can't use Temporal .* nowhere"),
        ({"WORKCELL_TEMPORAL_TLS": "true"}, "Can't use Temporal .* with TLS"),
    ],
)
async def test_a_replica_that_does_not_fit_is_refused(cluster, tmp_path, change, said):
    replica = cluster.replicas[0]
    misfit = agent_process(replica.model, replica.sandbox, tmp_path, **cluster.variables | change)

    with pytest.raises(AssertionError, match=f"error: {said}"):
        await misfit.start()
    assert await misfit.process.wait() == 2


async def test_a_change_of_the_default_models_reaches_every_replica(cluster):
    first, second = cluster.replicas

    async def both_have(primary, fallback):
        listed = [(await each.rpc("ListModels")).defaults for each in cluster.replicas]
        return {(each.primary, each.fallback) for each in listed} == {(primary, fallback)}

    before = (await first.rpc("ListModels")).defaults
    try:
        await first.rpc("SetModels", primary="scripted/small")
        await second.rpc("SetModels", fallback="")
        await eventually(lambda: both_have("scripted/small", ""))
        assert (await second.run([DONE])).of("model_turn")[0].model == "scripted/small"
    finally:
        await second.rpc("SetModels", use_settings=True)
        await eventually(lambda: both_have(before.primary, before.fallback))
