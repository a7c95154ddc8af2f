"""Tasks across stopped and killed services, and lost containers."""

import asyncio
import signal
import uuid

import pytest

from tests.support.services import BUSYBOX_IMAGE, eventually
from tests.support.stack import (
    DONE,
    agent_process,
    bash,
    call,
    containers_of,
    docker,
    running_stack,
    workspace,
)
from workcell.agent import v1 as pb

# It counts its own runs, and ends only when the test lets it.
GATED = "echo ran >>runs; echo waiting; until [ -e /tmp/go ]; do sleep 0.05; done; cat runs"


@pytest.fixture(scope="module")
async def own(tmp_path_factory):
    async with running_stack(tmp_path_factory.mktemp("recovery")) as stack:
        yield stack


def sandbox_of(task):
    return task.of("sandbox_changed")[-1].sandbox_id


async def restart(*services, how=signal.SIGKILL):
    await asyncio.gather(*(service.stop(how) for service in services))
    await asyncio.gather(*(service.start() for service in services))


@pytest.mark.parametrize(
    ("victims", "how"),
    [
        (["agent"], signal.SIGKILL),
        (["sandbox"], signal.SIGKILL),
        (["agent", "sandbox"], signal.SIGKILL),
        (["agent", "sandbox"], signal.SIGTERM),
    ],
)
async def test_a_task_attaches_to_its_running_command_after_a_restart(own, victims, how):
    request = pb.RunTaskRequest(
        request_id=uuid.uuid4().hex, goal=own.script([bash("true"), bash(GATED), DONE])
    )
    first = own.submit(request)
    await first.until("tool_output")

    await restart(*(getattr(own, name) for name in victims), how=how)
    await own.exec_in(sandbox_of(first), "touch /tmp/go")
    task = await own.submit(request).finish()

    assert task.id == first.id
    assert task.assert_succeeded().result.trace[1].output == "waiting\nran"
    assert len(task.requests) == 3
    assert len(task.of("tool_call")) == len(task.of("tool_result")) == 2


async def test_a_wait_survives_a_restart(own):
    task = own.start([bash("echo approved"), DONE], permission_mode=pb.PERMISSION_MODE_ASK)
    needed = await task.until("input_needed")

    await restart(own.agent)
    task.reconnect()
    assert list((await own.rpc("GetTask", task_id=task.id)).task.pending_inputs) == [needed]
    await task.answer(needed, approve=True)

    assert (await task.finish()).result.trace[0].output == "approved"
    assert len(task.of("input_needed")) == 1


async def test_a_sub_agent_recovers_like_any_task(own):
    sub_goal = own.script([bash(GATED), {"text": "Sub-answer."}])
    task = own.start([call("task", goal=sub_goal), DONE])
    await task.until("tool_output")

    await restart(own.agent)
    task.reconnect()
    await own.exec_in(sandbox_of(task), "touch /tmp/go")

    outputs = [entry.output for entry in (await task.finish()).assert_succeeded().result.trace]
    assert outputs == ["Sub-answer.", "waiting\nran"]
    assert len(own.model.requests_for(sub_goal)) == 2


@pytest.mark.parametrize("agent_is_down", [False, True])
async def test_a_lost_container_is_rebuilt_and_its_command_not_repeated(own, agent_is_down):
    task = own.start(
        [
            bash("echo edited >>file; echo x >/tmp/scratch"),
            bash(GATED),
            bash("cat file /tmp/set-up; ls runs /tmp/scratch 2>/dev/null | wc -l"),
            DONE,
        ],
        workspace=workspace({"file": "original\n"}),
        setup=["echo prepared >/tmp/set-up"],
    )
    await task.until("tool_output")

    if agent_is_down:
        await own.agent.kill()
    container = await docker("ps", "--quiet", "--filter", f"name={sandbox_of(task)}")
    await docker("rm", "--force", "--volumes", container.strip())
    if agent_is_down:
        await own.agent.start()
        task.reconnect()
    result = (await task.finish()).assert_succeeded().result

    assert "outcome is unknown" in result.trace[1].error
    assert result.trace[2].output == "original\nedited\nprepared\n0"
    assert "Missing now: running processes" in task.told
    assert [change.state for change in task.of("sandbox_changed")] == [
        pb.SANDBOX_STATE_READY,
        pb.SANDBOX_STATE_LOST,
        pb.SANDBOX_STATE_READY,
    ]
    assert result.patch.changed_files == ["file"]


async def test_a_container_that_vanishes_as_it_starts_is_replaced(own):
    before = set(await containers_of(own.agent.data_dir))
    task = own.start([DONE, DONE], sandbox={"image": BUSYBOX_IMAGE})
    await task.until("started")

    async def removed_one():
        new = set(await containers_of(own.agent.data_dir)) - before
        return new and await docker("rm", "--force", "--volumes", *new)

    await eventually(removed_one)

    (await task.finish()).assert_succeeded()


async def test_a_loss_after_the_answer_costs_no_turn_if_every_change_is_stored(own):
    stored = asyncio.Event()

    async def answer(_):
        await stored.wait()
        return DONE

    task = own.start([bash("echo 1 >file"), answer], checks=["test -e file"])
    await task.until("files_changed")
    container = await docker("ps", "--quiet", "--filter", f"name={sandbox_of(task)}")
    await docker("rm", "--force", "--volumes", container.strip())
    stored.set()

    result = (await task.finish()).assert_succeeded().result
    assert task.of("sandbox_changed")[-1].state == pb.SANDBOX_STATE_LOST
    assert (result.steps, result.verified, result.patch.changed_files) == (2, True, ["file"])


async def test_a_second_process_never_takes_over_live_tasks(own):
    task = own.start([bash(GATED), DONE])
    await task.until("tool_output")

    second = agent_process(own.model, own.sandbox, own.agent.data_dir)
    with pytest.raises(AssertionError, match="error: Another agent service is using"):
        await second.start()
    await own.exec_in(sandbox_of(task), "touch /tmp/go")

    assert await second.process.wait() == 2
    assert (await task.finish()).assert_succeeded().result.trace[0].output == "waiting\nran"


async def test_a_sandbox_is_deleted_even_if_its_service_was_away_at_the_end(own):
    task = await own.run([bash("true"), DONE])
    await own.sandbox.kill()
    await own.rpc("DeleteTask", task_id=task.id)
    await own.sandbox.start()

    async def it_is_gone():
        return sandbox_of(task) not in await own.sandboxes()

    await eventually(it_is_gone)
