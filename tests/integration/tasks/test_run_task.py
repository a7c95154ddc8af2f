"""A task from its request to its result."""

import json

import grpc
import pytest
from google.protobuf.duration_pb2 import Duration
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.stack import DONE, apply_patch, bash, call, refusal, workspace
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError, UnauthenticatedError
from workcell.sandbox import v1 as sandbox_pb

MIB = 1024 * 1024
FILES = {"calc.py": "def add(a, b):\n    return a - b\n", "README": "A calculator.\n"}


async def test_a_task_streams_its_work_and_returns_a_patch_that_applies(stack, tmp_path):
    task = await stack.run(
        [
            {"text": "Looking.", **call("read_file", path="calc.py")},
            call("edit_file", path="calc.py", old_string="a - b", new_string="a + b"),
            bash("python3 -c 'import calc; print(calc.add(2, 3))'; rm README"),
            {"text": "Fixed the sign."},
        ],
        workspace=workspace(FILES),
    )

    result = task.assert_succeeded().result
    stored = [event for event in task.events if event.sequence]
    assert [event.sequence for event in stored] == list(range(1, len(stored) + 1))
    assert (stored[0].WhichOneof("kind"), len(task.of("finished"))) == ("started", 1)
    assert "".join(delta.text for delta in task.of("text_delta")) == "Looking.Fixed the sign."
    assert [delta.text[0] for delta in task.of("text_delta") if delta.first] == ["L", "F"]
    assert "".join(piece.text for piece in task.of("tool_output")) == "5\n"
    assert result.output == "Fixed the sign."
    assert [(entry.step, entry.tool) for entry in result.trace] == [
        (1, "read_file"),
        (2, "edit_file"),
        (3, "bash"),
    ]
    turns = [turn.usage for turn in task.of("model_turn")]
    assert result.usage.prompt_tokens == sum(usage.prompt_tokens for usage in turns) > 0
    assert result.usage.cost_usd == pytest.approx(sum(usage.cost_usd for usage in turns))
    assert result.usage_by_tool["bash"] == turns[2]
    assert result.patch.changed_files == ["README", "calc.py"]
    assert "__pycache__" in " ".join(result.patch.excluded_paths)
    assert await stack.artifact(result.patch.artifact_id) == result.patch.diff
    assert await apply_patch(result.patch.diff, FILES, tmp_path) == {
        "calc.py": b"def add(a, b):\n    return a + b\n"
    }


async def test_a_task_that_calls_no_tool_gets_no_sandbox(stack):
    task = await stack.run([{"text": "Four."}])

    assert (task.result.output, task.of("sandbox_changed")) == ("Four.", [])
    assert task.result.patch.HasField("diff") and not task.result.patch.artifact_id


async def test_a_change_that_is_undone_leaves_no_patch(stack):
    turns = [bash("echo x >>calc.py; echo y >new"), bash("sed -i '$d' calc.py; rm new"), DONE]
    task = await stack.run(turns, workspace=workspace(FILES))

    assert len(task.of("files_changed")) == 2
    assert task.assert_succeeded().result.patch.size_bytes == 0


async def test_sections_from_different_steps_join_into_one_patch(stack, tmp_path):
    files = {"a": "file\n", "d/x": "in a folder\n", "keep": "1\n"}
    task = await stack.run(
        [
            bash("rm a; rm -r d; echo 2 >>keep"),
            bash(r"mkdir a; echo now >a/b; printf '\0\377' >'odd \ name'"),
            bash("echo flat >d; echo 3 >>keep"),
            DONE,
        ],
        workspace=workspace(files),
    )

    assert await apply_patch(task.result.patch.diff, files, tmp_path) == {
        "a/b": b"now\n",
        "d": b"flat\n",
        "keep": b"1\n2\n3\n",
        "odd \\ name": b"\0\377",
    }


async def test_a_file_too_large_for_the_patch_costs_no_other_change(stack):
    turns = [
        bash("yes $(seq -s. 999) | head -c 129M >big; seq 50000 >small"),
        call("give_up", reason="It is too hard."),
    ]
    patch = (await stack.run(turns)).result.patch

    assert (patch.changed_files, patch.excluded_paths) == (["small"], ["big"])


async def test_a_file_that_had_no_room_in_the_patch_is_kept_once_it_has(stack):
    fill = "yes $(seq -s. 999) | head -c"
    task = await stack.run([bash(f"{fill} 124M >a; {fill} 5M >b"), DONE, bash("rm a"), DONE])

    assert "did not fit: b." in task.told
    assert task.assert_succeeded().result.patch.changed_files == ["b"]


async def test_no_reply_passes_a_mebibyte_and_nothing_is_lost(stack, tmp_path):
    content = "".join(f"line {number}\n" for number in range(100_000))
    turns = [call("write_file", path="big.txt", content=content), bash("seq 700000 >numbers"), DONE]
    task = await stack.run(turns)

    assert len(content) > MIB
    assert max(event.ByteSize() for event in task.events) < MIB
    patch = task.assert_succeeded().result.patch
    assert patch.size_bytes > 5 * MIB and not patch.HasField("diff")
    after = await apply_patch(await stack.artifact(patch.artifact_id), {}, tmp_path)
    assert (after["big.txt"], after["numbers"][-7:]) == (content.encode(), b"700000\n")
    whole = json.loads(await stack.artifact(task.events[-1].clipped_artifact_id))
    assert whole["finished"]["result"]["trace"][0]["input"]["content"] == content
    described = (await stack.rpc("GetTask", task_id=task.id)).task
    assert described.clipped_artifact_id == task.events[-1].clipped_artifact_id


async def test_reasoning_is_replayed_to_the_model_and_shown_to_nobody(stack):
    task = await stack.run([{"reasoning": "private musing", **bash("true")}, DONE])

    assert "private musing" in json.dumps(task.requests[-1])
    assert not any(b"private musing" in event.SerializeToString() for event in task.events)


@pytest.mark.parametrize(
    ("budget", "reason", "steps"),
    [
        (pb.Budget(max_steps=3), "MAX_STEPS", 3),
        (pb.Budget(max_cost_usd=1.5), "MAX_COST_USD", 2),
        (pb.Budget(max_tokens=1), "MAX_TOKENS", 1),
        (pb.Budget(), "MAX_COST_USD", 5),
    ],
)
async def test_a_budget_ends_the_task_with_its_work_so_far(stack, budget, reason, steps):
    turns = [{**bash(f"echo {n} >>log"), "usage": {"cost": 1.0}} for n in range(9)]
    result = (await stack.run(turns, budget=budget)).result

    assert (result.status, result.error.reason) == (pb.TASK_STATUS_FAILED, reason)
    assert (result.steps, len(result.trace)) == (steps, steps)
    assert result.patch.diff.endswith(f"+{steps - 1}\n".encode())


async def test_the_default_is_a_hundred_steps(stack):
    turns = [call("todo_write", steps=[{"id": "1", "text": f"Step {n}"}]) for n in range(101)]
    result = (await stack.run(turns)).result

    assert (result.error.reason, result.steps) == ("MAX_STEPS", 100)


async def test_a_token_cap_holds_where_no_price_is_known(stack):
    usage = {"cost": None, "prompt_tokens": 1000, "completion_tokens": 3_000_000}
    stack.model.add_model("nobody/unpriced", prices=None, window=100_000_000)
    turns = [{**bash(f"echo {n}"), "usage": usage} for n in range(4)]
    result = (await stack.run(turns, model=pb.ModelOptions(primary="nobody/unpriced"))).result

    assert (result.error.reason, result.steps) == ("MAX_TOKENS", 2)
    assert not result.usage.HasField("cost_usd")


async def test_the_time_budget_ends_a_task_in_mid_turn(stack):
    budget = pb.Budget(max_duration=Duration(nanos=300_000_000))
    task = await stack.run([{"text": "Late.", "delay_seconds": 200}], budget=budget)

    assert task.result.error.reason == "MAX_DURATION"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"goal": " \n"}, "goal is empty"),
        ({"goal": "x" * MIB}, "limit is 524,288"),
        ({"tools": ["teleport"]}, "no tool 'teleport'"),
        ({"model": pb.ModelOptions(primary="nobody/nothing")}, "no model 'nobody/nothing'"),
        ({"workspace": workspace({"../up": ""})}, "inside the workspace"),
        ({"workspace": workspace({"a": "", "a/b": ""})}, "also a file"),
        ({"workspace": pb.Workspace(git=pb.GitSource(url="ssh://example.com/r"))}, "http or https"),
        ({"checks": [" "]}, "would always pass"),
        ({"attempts": 2}, "needs checks"),
        ({"branches": 2}, "needs checks"),
        ({"branches": 9, "checks": ["true"]}, "8 at most"),
        ({"branches": 2, "checks": ["true"], "permission_mode": 3}, "READ_ONLY"),
        ({"model": {"escalation": ["scripted/small"], "primary": "scripted/small"}}, "not both"),
        ({"model": {"escalation": ["scripted/small", " "]}}, "is empty"),
        ({"model": {"escalation": ["scripted/small", "scripted/smal"]}}, "Did you mean"),
        ({"at_sequence": 1}, "needs continue_task_id"),
        ({"secrets": ["abc"]}, "under 6 characters"),
        ({"budget": pb.Budget(max_cost_usd=float("nan"))}, "above 0"),
        ({"images": [b"not an image"]}, "not a PNG"),
        ({"client_tools": [pb.ClientTool(name="bash")]}, "Two tools are named bash"),
        ({"client_tools": [pb.ClientTool(name="a", requires=["b"])]}, "requires 'b'"),
        ({"client_tools": [pb.ClientTool(name="a", requires=["a"])]}, "require each other"),
        ({"permission_rules": [pb.PermissionRule(tool="bash")]}, "allow, ask or deny"),
        ({"request_id": "a\0b"}, "control character"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(stack, fields, cause):
    error = await refusal(stack.submit(pb.RunTaskRequest(**{"goal": "Go."} | fields)).finish())

    assert isinstance(error, InvalidArgumentError)
    assert cause in error.message


async def test_an_unknown_image_ends_the_task_before_any_model_call(stack):
    task = await stack.run([DONE], sandbox=sandbox_pb.SandboxSpec(image="Not A Name"))

    assert "Not A Name" in task.result.error.message
    assert task.requests == []


async def test_only_health_needs_no_token(stack):
    health = await health_pb2_grpc.HealthStub(stack.channel).Check(health_pb2.HealthCheckRequest())
    wrong = stack.stub.ListTasks(pb.ListTasksRequest(), metadata=[("authorization", "Bearer no")])

    assert health.status == health_pb2.HealthCheckResponse.SERVING
    assert isinstance(await refusal(wrong), UnauthenticatedError)
    assert (await refusal(stack.stub.ListTasks(pb.ListTasksRequest()))).code == (
        grpc.StatusCode.UNAUTHENTICATED
    )
