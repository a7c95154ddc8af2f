"""The default tools, as the model meets them."""

import base64
import json
import re

from tests.support.services import BUSYBOX_IMAGE
from tests.support.stack import DONE, bash, call, together, workspace
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
FILES = {
    "src/app.py": "def greet(name):\n\treturn 'hello ' + name\n",
    "src/util.py": "LIMIT = 1\nLIMIT_AGAIN = 1\n",
    "notes.txt": "\ufeffone\r\ntwo\r\nthree",
    "blob.bin": b"\0\1\2",
}


async def results(stack, *calls, **fields):
    fields.setdefault("workspace", workspace(FILES))
    task = await stack.run([together(*calls), DONE], **fields)
    return task.assert_succeeded().result.trace


async def test_commands_report_their_output_and_exit(stack):
    trace = await results(
        stack,
        bash("echo out; sleep 0.1; echo err >&2; exit 3"),
        bash("true"),
        bash(r"printf 'a\377b'"),
        bash("echo before; sleep 60", timeout_seconds=0.5),
        call("execute", argv=["echo", "$HOME; *"]),
        call("execute", argv=["no-such-program"]),
    )

    assert [entry.error for entry in trace] == [""] * 6
    assert [entry.output for entry in trace[:3]] == [
        "out\nerr\n[exit code 3]",
        "[no output]",
        "a�b",
    ]
    assert re.fullmatch(r"before\n\[exit code \d+: it ran past its timeout.*\]", trace[3].output)
    assert trace[4].output == "$HOME; *"
    assert "no-such-program" in trace[5].output and "exit code 127" in trace[5].output


async def test_a_background_command_runs_on_and_logs_to_a_file(stack):
    task = await stack.run(
        [
            bash("echo serving; sleep 300", background=True),
            bash("until grep -h serving /tmp/task_*.log; do sleep 0.05; done 2>/dev/null"),
            DONE,
        ]
    )

    assert task.result.trace[0].output.startswith("Started. Its output goes to /tmp/task_")
    assert task.result.trace[1].output == "serving"


async def test_long_output_comes_as_head_and_tail_and_the_rest_can_be_read(stack):
    def read_the_middle(body):
        path = re.search(r'the path "(\w+)"', body["messages"][-1]["content"])[1]
        return call("read_file", path=path, offset=25_000, limit=2)

    task = await stack.run([bash("seq 50000"), read_the_middle, DONE])

    long, middle = (entry.output for entry in task.result.trace)
    assert long.startswith("1\n2\n") and long.endswith("49999\n50000") and len(long) < 16_000
    assert middle == "25000\t25000\n25001\t25001\n[there is more: go on with offset 25002]"


async def test_the_reading_tools(stack):
    trace = await results(
        stack,
        call("read_file", path="/workspace/src/app.py", offset=None),
        call("read_file", path="notes.txt"),
        call("read_file", path="notes.txt", offset=9),
        call("list_dir"),
        call("glob", pattern="*.py"),
        call("grep", pattern="limit_", ignore_case=True),
        call("grep", pattern="nowhere"),
        call("read_file", path="blob.bin"),
        call("read_file", path="missing"),
    )

    assert [entry.output for entry in trace[:7]] == [
        "1\tdef greet(name):\n2\t\treturn 'hello ' + name",
        "1\tone\n2\ttwo\n3\tthree",
        "[the file has 3 lines]",
        "blob.bin (3)\nnotes.txt (18)\nsrc/",
        "src/app.py\nsrc/util.py",
        "src/util.py:2:LIMIT_AGAIN = 1",
        "[no match]",
    ]
    assert "binary" in trace[7].error
    assert "missing" in trace[8].error


async def test_a_failed_edit_says_why_and_changes_nothing(stack):
    edits = [
        {"old_string": "LIMIT_AGAIN", "new_string": "OTHER"},
        {"old_string": "absent", "new_string": ""},
    ]
    trace = await results(
        stack,
        call("edit_file", path="src/app.py", old_string="return 'helo ' + name", new_string="x"),
        call("edit_file", path="src/util.py", old_string="= 1", new_string="= 2"),
        call("multi_edit", path="src/util.py", edits=edits),
        call("edit_file", path="src/util.py", old_string="1", new_string="2", replace_all=True),
        bash("cat src/util.py"),
    )

    assert "return 'hello ' + name" in trace[0].error
    assert "2" in trace[1].error and trace[2].error
    assert trace[3].output.startswith("Edited src/util.py in 2 places.")
    assert trace[4].output == "LIMIT = 2\nLIMIT_AGAIN = 2"


async def test_file_tools_stay_inside_the_workspace(stack):
    trace = await results(
        stack,
        bash("echo outside >/tmp/target; ln -s /tmp/target link; ln -s /tmp folder"),
        call("read_file", path="link"),
        call("read_file", path="../tmp/target"),
        call("write_file", path="link", content="x"),
        call("write_file", path="folder/new", content="x"),
        call("edit_file", path="link", old_string="outside", new_string="x"),
        call("list_dir", path="folder"),
        call("grep", pattern="outside", path="/tmp"),
        call("glob", pattern="*", path="folder"),
        bash("cat /tmp/target; ls /tmp/new"),
    )

    assert all("workspace" in entry.error for entry in trace[1:-1]), trace
    assert trace[-1].output.startswith("outside\n") and "exit code" in trace[-1].output


async def test_a_bad_call_goes_back_to_the_model(stack):
    trace = await results(
        stack,
        call("teleport"),
        call("bash"),
        call("bash", command="true", colour="red"),
        {"tool_calls": [{"name": "bash", "arguments": '{"command": oops}'}]},
        call("bash", command="echo a\0b"),
        call("bash", command="echo", deep=json.loads("[" * 60 + "]" * 60)),
    )

    assert "no tool 'teleport'" in trace[0].error and "bash" in trace[0].error
    assert "command: Field required" in trace[1].error
    assert "colour" in trace[2].error
    assert "JSON" in trace[3].error
    assert "NUL" in trace[4].error
    assert "deep" in trace[5].error


async def test_calls_that_only_read_run_together_and_the_others_in_order(stack):
    reads = [call("read_file", path="notes.txt"), call("glob", pattern="*")]
    task = await stack.run(
        [together(*reads, bash("echo 1 >f"), call("read_file", path="f")), DONE],
        workspace=workspace(FILES),
    )

    kinds = [e.WhichOneof("kind") for e in task.events if e.sequence]
    order = [kind.removeprefix("tool_") for kind in kinds if kind.startswith("tool_")]
    assert order == ["call", "call", "result", "result", "call", "result", "call", "result"]
    assert task.result.trace[3].output == "1\t1"


async def test_the_tools_work_in_an_image_with_only_sh(stack):
    trace = await results(
        stack,
        call("write_file", path="new/file", content="one\n"),
        call("edit_file", path="new/file", old_string="one", new_string="two"),
        call("grep", pattern="two", path="new"),
        bash("cat new/file; command -v python3"),
        sandbox=sandbox_pb.SandboxSpec(image=BUSYBOX_IMAGE),
    )

    assert trace[2].output == "new/file:1:two"
    assert trace[3].output.startswith("two\n[exit code")


async def test_a_request_chooses_its_tools(stack):
    named = await stack.run([DONE], tools=["grep"])
    none = await stack.run([DONE], no_default_tools=True)

    assert [tool["function"]["name"] for tool in named.requests[0]["tools"]] == ["grep"]
    assert not none.requests[0].get("tools")


async def test_no_tools_schema_has_a_reference(stack):
    tools = json.dumps((await stack.run([DONE])).requests[0]["tools"])

    assert "depends_on" in tools and "$ref" not in tools


async def test_images_reach_a_model_that_can_see(stack):
    files, look = workspace({"dot.png": PNG}), [call("read_file", path="dot.png"), DONE]
    blind = pb.ModelOptions(primary=stack.model.add_model("nobody/blind", sees_images=False))

    seeing = await stack.run(look, workspace=files, images=[PNG])
    unseeing = await stack.run(look, workspace=files, model=blind)

    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert [json.dumps(body).count(url) for body in seeing.requests] == [1, 2]
    assert "can't see" in unseeing.result.trace[0].error
