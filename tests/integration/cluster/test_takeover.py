"""A replica is killed, stopped or frozen, and another goes on with its tasks."""

import asyncio
import time

import pytest

from tests.integration.cluster.support import (
    ASK,
    ASKS,
    ENDLESS,
    GATED,
    Pause,
    moved,
    open_gates,
    states,
)
from tests.integration.setup_cache.support import CHECK, FIX, Project, uses
from tests.support.cluster import frozen
from tests.support.services import eventually
from tests.support.stack import DONE, bash, workspace

pytestmark = pytest.mark.slow


async def under_way(cluster, turns, **fields):
    """A task in its gated command, its replica, and the other, through which it is followed."""
    task = cluster.replicas[0].start(turns, **fields)
    await task.until("tool_output", lambda piece: "waiting" in piece.text)
    worker, other = await cluster.worker_of(task)
    return moved(task, other), worker, other


async def taken_over(cluster, task):
    since, epoch = time.monotonic(), "SELECT epoch FROM tasks WHERE id = %s"
    await eventually(lambda: cluster.sql(epoch, task.id) != [(1,)])
    print(f"taken over after {time.monotonic() - since:.1f} s")


async def test_a_killed_replicas_command_is_attached_to_in_its_sidecar(cluster):
    task, worker, _ = await under_way(cluster, [bash(GATED), DONE])

    await worker.agent.kill()
    await taken_over(cluster, task)
    await open_gates(worker)

    assert (await task.finish()).assert_succeeded().result.trace[0].output == "waiting\nran"
    assert states(task) == ["READY"] and len(task.requests) == 2


async def test_sigterm_hands_over_at_once_and_a_set_up_runs_on(cluster):
    task, worker, other = await under_way(cluster, [bash("true"), DONE], setup=[GATED])
    before = await other.sandboxes()

    assert await worker.agent.stop() == 0
    await taken_over(cluster, task)
    described = await cluster.temporal.client.get_workflow_handle(task.id).describe()
    await open_gates(worker)

    [activity] = described.raw_description.pending_activities
    assert not activity.last_failure.HasField("timeout_failure_info")
    assert (await task.finish()).assert_succeeded().of("setup")[0].output.split() == [
        "waiting",
        "ran",
    ]
    assert (await other.sandboxes()).keys() <= before.keys()


async def test_with_its_sidecar_gone_too_the_sandbox_is_rebuilt_and_later_deleted(cluster):
    turns = [bash("echo edited >>file"), bash(GATED), bash("cat file; ls"), DONE]
    task, worker, other = await under_way(cluster, turns, workspace=workspace({"file": "first\n"}))
    since = time.monotonic()

    await asyncio.gather(worker.agent.kill(), worker.sandbox.kill())
    await task.until("sandbox_changed")
    await task.until("sandbox_changed")
    print(f"rebuilt after {time.monotonic() - since:.1f} s")
    trace = (await task.finish()).assert_succeeded().result.trace

    assert "outcome is unknown" in trace[1].error and trace[2].output == "first\nedited\nfile"
    assert states(task) == ["READY", "LOST", "READY"]
    lost, _, rebuilt = (change.sandbox_id for change in task.of("sandbox_changed"))

    async def is_deleted(replica, sandbox_id):
        return sandbox_id not in await replica.sandboxes()

    await other.rpc("DeleteTask", task_id=task.id)
    await eventually(lambda: is_deleted(other, rebuilt))  # the dead sidecar holds up nothing
    await worker.sandbox.start()
    await eventually(lambda: is_deleted(worker, lost))


async def test_a_task_whose_setup_cache_is_on_a_dead_machine_moves_and_runs_it_again(cluster):
    project = Project(None)
    task, worker, _ = await under_way(
        cluster,
        [FIX, bash(GATED), bash("true"), DONE],
        workspace=workspace(project.files),
        setup=[project.setup],
        checks=[CHECK],
    )

    await asyncio.gather(worker.agent.kill(), worker.sandbox.kill())

    assert (await task.finish()).result.verified
    assert uses(task) == ["MISS NO_ENTRY", "STORED", "MISS NO_ENTRY", "STORED", "HIT"]


async def test_a_replica_hands_on_its_tasks_and_takes_none_while_its_sidecar_is_dead(cluster):
    task, worker, other = await under_way(cluster, [bash(GATED), bash("true"), DONE])

    await worker.sandbox.kill()
    await taken_over(cluster, task)
    meanwhile = [worker.run([bash("true"), DONE]) for _ in range(4)]
    for each in await asyncio.gather(task.finish(), *meanwhile):
        assert each.assert_succeeded().result.trace[-1].error == ""

    await asyncio.gather(worker.sandbox.start(), other.agent.stop())
    (await worker.run([bash("true"), DONE])).assert_succeeded()


async def test_a_turn_that_is_taken_over_tells_watchers_that_its_text_starts_anew(cluster):
    task = cluster.replicas[0].start([pause := Pause(ENDLESS[0])])
    await asyncio.gather(task.until("started"), pause.asked.wait())
    worker, other = await cluster.worker_of(task)
    task = moved(task, other)
    pause.go.set()
    await task.until("text_delta", lambda delta: not delta.first)

    pause.turn = {"text": "Something else, in several pieces."}
    await worker.agent.stop()
    shown = ""
    for delta in (await task.finish()).of("text_delta"):
        shown = delta.text if delta.first else shown + delta.text

    assert shown == task.result.output == pause.turn["text"]


async def test_a_replica_that_froze_before_a_model_replied_does_nothing_with_the_reply(cluster):
    pause = Pause(bash("echo once >>log; cat log"))
    task = cluster.replicas[0].start([bash("true"), pause, last := Pause()])
    await asyncio.gather(task.until("tool_result"), pause.asked.wait())
    worker, other = await cluster.worker_of(task)
    task = moved(task, other)

    with frozen(worker.agent):
        pause.go.set()
        await taken_over(cluster, task)
        await last.asked.wait()
    await eventually(lambda: cluster.has_let_go(worker, task))
    last.go.set()

    assert (await task.finish()).assert_succeeded().result.trace[1].output == "once"
    assert cluster.sql("SELECT epoch FROM tasks WHERE id = %s", task.id) == [(2,)]
    assert len(task.of("model_turn")) == 3 and len(task.requests) == 4


async def test_a_replica_that_froze_just_before_a_model_call_does_not_make_it_later(cluster):
    refused = DONE | {"faults": [{"status": 429, "retry_after": 3}]}
    task = cluster.replicas[0].start([pause := Pause(bash("true")), refused])
    await asyncio.gather(task.until("started"), pause.asked.wait())
    worker, other = await cluster.worker_of(task)
    task = moved(task, other)
    pause.go.set()
    await task.until("model_retry")

    with frozen(worker.agent):
        (await task.finish()).assert_succeeded()
    await eventually(lambda: cluster.has_let_go(worker, task))

    assert len(task.requests) == 3


async def test_a_replica_that_froze_with_its_tasks_row_locked_is_passed_by(cluster):
    task = cluster.replicas[0].start([pause := Pause()])
    await asyncio.gather(task.until("started"), pause.asked.wait())
    worker, other = await cluster.worker_of(task)
    task = moved(task, other)

    with cluster.locked("events", "SHARE") as unlock:
        pause.go.set()
        await eventually(lambda: cluster.blocked("INSERT INTO events"))
        with frozen(worker.agent):
            unlock()
            await taken_over(cluster, task)
            await task.finish()
    await eventually(lambda: cluster.has_let_go(worker, task))

    assert (await worker.watch(task.id).finish()).assert_succeeded().sequence == task.sequence == 3


async def test_a_machine_that_froze_just_before_a_command_does_not_run_it_later(cluster):
    """Its sidecar is frozen too, so the successor can't raise the old sandbox's epoch."""
    pause = Pause(bash("touch /tmp/ran"))
    task = cluster.replicas[0].start([bash("true"), pause, DONE])
    await asyncio.gather(task.until("tool_result"), pause.asked.wait())
    worker, other = await cluster.worker_of(task)
    task, old = moved(task, other), task.of("sandbox_changed")[0].sandbox_id
    cluster.sql("DELETE FROM sandboxes WHERE id = %s", old)  # or a janitor hides the proof

    with cluster.stalling_commits("events", "new.kind = 'tool_call'") as let_commit:
        pause.go.set()
        await eventually(lambda: cluster.blocked("COMMIT"))
        with frozen(worker.agent, worker.sandbox):
            let_commit()
            await task.finish()
    await eventually(lambda: cluster.has_let_go(worker, task))

    assert "outcome is unknown" in task.assert_succeeded().result.trace[1].error
    assert await worker.exec_in(old, "test -e /tmp/ran || echo never") == "never\n"


async def test_a_sandbox_whose_making_went_unanswered_is_deleted(cluster):
    with cluster.stalling_commits("sandboxes", "NOT starts_with(NEW.id, 'request/')") as let_commit:
        task = cluster.replicas[0].start([bash("true"), DONE])
        await task.until("tool_call")
        await eventually(lambda: cluster.blocked("COMMIT"))
        worker, other = await cluster.worker_of(task)
        [made] = [s for s in (await worker.sandboxes()).values() if task.id in s.request_id]
        await asyncio.gather(worker.agent.kill(), worker.sandbox.kill())
        # The commit that would have recorded the sandbox dies with its worker.
        cluster.sql(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
            "WHERE query = 'COMMIT' AND wait_event_type = 'Lock' AND datname = current_database()"
        )
        assert not cluster.sql("SELECT 1 FROM sandboxes WHERE id = %s", made.id)
        let_commit()
    (await moved(task, other).finish()).assert_succeeded()
    await worker.sandbox.start()

    async def is_deleted():
        return made.id not in await worker.sandboxes()

    await eventually(is_deleted)


async def test_an_answer_is_not_lost_when_its_signal_is(cluster):
    one, two = cluster.replicas
    task = two.start(ASKS, **ASK)
    needed = await task.until("input_needed")
    await eventually(lambda: cluster.is_asleep(task))

    with cluster.stalling_commits("inbox") as let_commit:
        answering = asyncio.create_task(
            one.rpc("AnswerToolCall", task_id=task.id, call_id=needed.call_id, output="7")
        )
        await eventually(lambda: cluster.blocked("COMMIT"))
        await one.agent.kill()
        let_commit()
    await asyncio.gather(answering, return_exceptions=True)

    assert (await task.finish()).assert_succeeded().result.trace[0].output == "7"
