"""Resuming a stream, repeating a request, and queueing."""

import asyncio
import uuid

import grpc

from tests.support.stack import DONE, another_agent, bash, refusal
from workcell.agent import v1 as pb
from workcell.errors import AlreadyExistsError, InvalidArgumentError, ResourceExhaustedError


def stored(task):
    return [event for event in task.events if event.sequence]


async def test_a_watcher_resumes_after_any_sequence_number(stack):
    task = await stack.run([bash("echo 1 >f"), bash("echo 2"), DONE])

    for after in range(task.sequence):
        assert (await stack.watch(task.id, after).finish()).events == stored(task)[after:]
    assert await stack.watch(task.id, task.sequence).stream.read() is grpc.aio.EOF
    beyond = await refusal(stack.watch(task.id, task.sequence + 1).finish())
    assert isinstance(beyond, InvalidArgumentError)


async def test_watchers_that_join_at_any_moment_see_the_same_events(stack):
    task = stack.start([*(bash(f"echo {n}") for n in range(20)), DONE])
    watchers = []
    for _ in range(20):
        await task.until("tool_result")
        watchers.append(asyncio.create_task(stack.watch(task.id).finish()))
        task.reconnect()
    await task.finish()

    assert [event.sequence for event in stored(task)] == list(range(1, task.sequence + 1))
    assert all(stored(watcher) == stored(task) for watcher in await asyncio.gather(*watchers))


async def test_a_stalled_watcher_loses_only_live_deltas_and_holds_up_nobody(stack):
    floods = [bash(f"yes {n} | head -c 4000000") for n in range(8)]
    async with stack.agent.channel() as channel:
        stalled = stack.start([*floods, DONE])
        await stalled.until("started")
        request = pb.WatchTaskRequest(task_id=stalled.id)
        stream = type(stack.stub)(channel).WatchTask(request, metadata=stack.metadata)
        prompt = await type(stalled)(stack, stream).finish()
    await stalled.finish()

    assert stored(stalled) == stored(prompt)
    assert sum(len(piece.text) for piece in stalled.of("tool_output")) < 8 * 4_000_000


async def test_a_request_id_starts_one_task_even_at_the_same_instant(stack):
    request = pb.RunTaskRequest(
        request_id=uuid.uuid4().hex, goal=stack.script([DONE]), workspace={"files": {"a": b"1"}}
    )
    tasks = await asyncio.gather(*(stack.submit(request).finish() for _ in range(5)))
    tasks.append(await stack.submit(request).finish())

    assert all(stored(task) == stored(tasks[0]) for task in tasks)
    assert len(tasks[0].requests) == 1
    request.context = "Something else."
    assert isinstance(await refusal(stack.submit(request).finish()), AlreadyExistsError)


async def test_tasks_queue_above_the_limit_and_a_full_queue_refuses(stack, tmp_path):
    limits = {"WORKCELL_MAX_RUNNING_TASKS": 1, "WORKCELL_MAX_QUEUED_TASKS": 2}
    async with another_agent(stack, tmp_path, **limits) as other:
        waiting = other.start([bash("true")], permission_mode=pb.PERMISSION_MODE_ASK)
        await waiting.until("input_needed")
        running = other.start([{"text": "word " * 1000, "stream_seconds": 1000}])
        await running.until("text_delta")
        queued = [other.start([DONE]), other.start([DONE])]
        for task in queued:
            await task.until("started")

        assert isinstance(await refusal(other.run([DONE])), ResourceExhaustedError)
        listed = await other.rpc("ListTasks", status=pb.TASK_STATUS_QUEUED)
        assert {task.id for task in listed.tasks} == {task.id for task in queued}

        await other.rpc("CancelTask", task_id=queued[0].id)
        assert (await queued[0].finish()).result.status == pb.TASK_STATUS_CANCELLED
        assert queued[0].requests == queued[1].requests == []
        await other.rpc("CancelTask", task_id=running.id)
        (await queued[1].finish()).assert_succeeded()
