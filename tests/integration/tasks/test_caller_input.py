"""Approvals, client tools, steering and cancelling."""

import asyncio

from google.protobuf.json_format import MessageToDict

from tests.support.services import eventually
from tests.support.stack import DONE, another_agent, bash, call, refusal, together, workspace
from workcell.agent import v1 as pb
from workcell.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)

ASK = pb.PERMISSION_MODE_ASK
ROLE = {"type": "object", "properties": {"role": {"type": "string"}}, "required": ["role"]}
HIRING = [
    pb.ClientTool(name="requirement_profile", description="Profiles.", input_schema=ROLE),
    pb.ClientTool(name="job_ad", description="Ads.", requires=["requirement_profile"]),
]


async def test_ask_mode_waits_before_whatever_writes_or_executes(stack):
    task = stack.start(
        [
            call("read_file", path="a"),
            call("edit_file", path="a", old_string="old", new_string="new"),
            call("write_file", path="b", content="fresh\n"),
            bash("rm a"),
            DONE,
        ],
        workspace=workspace({"a": "old\n"}),
        permission_mode=ASK,
    )

    edit = await task.until("input_needed")
    waiting = (await stack.rpc("GetTask", task_id=task.id)).task
    await task.answer(edit, approve=True)
    write = await task.until("input_needed")
    await task.answer(write, approve=False)
    command = await task.until("input_needed")
    await task.answer(command, deny="Keep that file.")
    result = (await task.finish()).assert_succeeded().result

    assert (waiting.status, list(waiting.pending_inputs)) == (pb.TASK_STATUS_WAITING, [edit])
    assert "-old\n+new" in edit.preview and "+fresh" in write.preview and command.preview == "rm a"
    assert "denied" in result.trace[2].error and "Keep that file." in result.trace[3].error
    assert result.patch.changed_files == ["a"] and result.patch.diff.endswith(b"+new\n")
    assert [answer.accepted for answer in task.of("input_answered")] == [True, False, False]


async def test_answers_are_safe_to_repeat_and_checked(stack):
    task = stack.start([bash("echo ran >>log; cat log"), DONE], permission_mode=ASK)
    needed = await task.until("input_needed")

    wrong_kind = await refusal(task.answer(needed, output="x"))
    unknown = await refusal(task.answer(pb.InputNeeded(call_id="call_9_9"), approve=True))
    await asyncio.gather(*(task.answer(needed, approve=True) for _ in range(3)))
    await task.finish()
    await task.answer(needed, approve=True)

    assert isinstance(wrong_kind, InvalidArgumentError) and isinstance(unknown, NotFoundError)
    assert isinstance(await refusal(task.answer(needed, deny="No.")), AlreadyExistsError)
    assert task.result.trace[0].output == "ran"


async def test_a_wait_is_not_the_tasks_time_and_ends_as_a_denial(stack, tmp_path):
    async with another_agent(stack, tmp_path, WORKCELL_ANSWER_TIMEOUT_SECONDS=4) as other:
        task = await other.run(
            [bash("true"), DONE], permission_mode=ASK, budget={"max_duration": {"seconds": 3}}
        )

    assert "Nobody answered in time" in task.assert_succeeded().result.trace[0].error


async def test_a_wait_keeps_the_sandbox_alive(stack):
    turns = [bash("true"), DONE]
    task = stack.start(turns, permission_mode=ASK, sandbox={"ttl": {"seconds": 20}})
    needed = await task.until("input_needed")

    async def outlives_the_wait():
        sandbox = (await stack.sandboxes())[task.of("sandbox_changed")[0].sandbox_id]
        return sandbox.expire_time.seconds > needed.expire_time.seconds

    await eventually(outlives_the_wait)
    await stack.rpc("CancelTask", task_id=task.id)

    assert (await task.finish()).result.status == pb.TASK_STATUS_CANCELLED
    assert (await stack.rpc("GetTask", task_id=task.id)).task.pending_inputs == []


async def test_client_tools_are_validated_ordered_and_handed_what_they_require(stack):
    task = stack.start(
        [
            together(call("job_ad"), call("requirement_profile", role=7)),
            call("requirement_profile", role="baker"),
            call("job_ad"),
            call("requirement_profile", role="cook"),
            call("job_ad"),
            DONE,
        ],
        client_tools=HIRING,
    )

    failing = await task.until("input_needed")
    await task.answer(failing, error="The directory is down.")
    await task.answer(await task.until("input_needed"), output="Cooks well.")
    ad = await task.until("input_needed")
    await task.answer(ad, output="Cook wanted.")
    trace = (await task.finish()).assert_succeeded().result.trace

    assert "job_ad needs requirement_profile to succeed first" in trace[0].error == trace[3].error
    assert "role" in trace[1].error and trace[2].error == "The directory is down."
    assert (failing.kind, MessageToDict(failing.input)) == (
        pb.INPUT_KIND_CLIENT_TOOL,
        {"role": "baker"},
    )
    handed = ad.required_results["requirement_profile"]
    assert handed.output == (await stack.artifact(handed.artifact_id)).decode() == "Cooks well."
    described = task.requests[0]["tools"][-1]["function"]["description"]
    assert "only after these have succeeded: requirement_profile" in described

    follow_up = stack.start([call("job_ad"), DONE], continue_task_id=task.id)
    again = await follow_up.until("input_needed")
    await follow_up.answer(again, output="")
    assert again.required_results["requirement_profile"] == handed
    (await follow_up.finish()).assert_succeeded()


async def test_a_message_is_read_once_before_the_task_can_succeed(stack):
    asked, release = asyncio.Event(), asyncio.Event()

    async def slow_answer(_):
        asked.set()
        await release.wait()
        return {"text": "First answer."}

    task = stack.start([slow_answer, {"text": "Second answer."}])
    await task.until("started")
    await asked.wait()
    message = {"task_id": task.id, "request_id": "m1", "text": "Use tabs."}
    await asyncio.gather(*(stack.rpc("SendMessage", **message) for _ in range(2)))
    release.set()
    await task.finish()

    assert task.result.output == "Second answer."
    assert task.told.count("Use tabs.") == len(task.of("user_message")) == 1
    await stack.rpc("SendMessage", **message)
    other_text = await refusal(stack.rpc("SendMessage", **message | {"text": "Spaces."}))
    too_late = await refusal(stack.rpc("SendMessage", **message | {"request_id": "m2"}))
    assert isinstance(other_text, AlreadyExistsError)
    assert isinstance(too_late, FailedPreconditionError)


async def test_cancelling_kills_the_command_and_keeps_the_partial_patch(stack):
    task = stack.start([bash("echo partial >work; echo ready; sleep 300"), DONE])
    await task.until("tool_output")

    await stack.rpc("CancelTask", task_id=task.id)
    result = (await task.finish()).result
    await stack.rpc("CancelTask", task_id=task.id)
    after = await stack.run([bash("pgrep -c sleep"), DONE], continue_task_id=task.id)

    assert (result.status, result.patch.changed_files) == (pb.TASK_STATUS_CANCELLED, ["work"])
    assert "stopped before this call finished" in task.of("tool_result")[0].error
    assert after.of("sandbox_changed")[0] == task.of("sandbox_changed")[0]
    assert after.result.trace[0].output.startswith("0\n")


async def test_cancelling_stops_the_model_stream(stack):
    task = stack.start([{"text": "word " * 1000, "stream_seconds": 1000}])
    await task.until("text_delta")

    await stack.rpc("CancelTask", task_id=task.id)

    assert (await task.finish()).result.status == pb.TASK_STATUS_CANCELLED
    assert task.of("model_turn") == []


async def test_a_request_id_serves_one_message_or_answer(stack):
    turns = [call("look_up", n=1), call("look_up", n=2), DONE]
    task = stack.start(turns, client_tools=[pb.ClientTool(name="look_up")])
    first = await task.until("input_needed")
    await stack.rpc("SendMessage", task_id=task.id, request_id="said", text="About: answered")
    await task.answer(first, request_id="answered", output="About: free")
    second = await task.until("input_needed")

    for reused in (
        stack.rpc("SendMessage", task_id=task.id, request_id="answered", text="More."),
        task.answer(second, request_id="answered", output="Found."),
        task.answer(second, request_id="said", output="Found."),
    ):
        assert (await refusal(reused)).reason == "REQUEST_ID_REUSED"
    await task.answer(first, request_id="answered", output="About: free")
    await task.answer(second, request_id="free", output="Found.")
    (await task.finish()).assert_succeeded()
