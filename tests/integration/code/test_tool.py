"""The agent's `run_code` tool."""

import json
import signal

import pytest

from tests.support import command
from tests.support.services import TOKEN, clean_environment
from tests.support.stack import DONE, bash, call, docker, running_stack
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow

TOOLS = ["default", "run_code"]
PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
WAIT = "import os\nprint('waiting', flush=True)\nwhile not os.path.exists('/tmp/go'): pass\n"


def cell(code, **arguments):
    return call("run_code", code=code, **arguments)


def outputs(task):
    return [each.output or each.error for each in task.of("tool_result")]


@pytest.fixture(scope="module")
async def stack(tmp_path_factory):
    variables = {"WORKCELL_SANDBOX_IMAGE": "", "WORKCELL_POOL_SIZE": 0}
    async with running_stack(tmp_path_factory.mktemp("tool"), variables) as running:
        yield running


async def test_cells_share_variables_and_their_files_are_in_the_patch(stack):
    turns = [
        cell("x = 6"),
        cell("print(open('out.txt', 'w').write(str(x * 7))); x"),
        bash("cat out.txt"),
        cell("1 / 0"),
        cell("while True: pass", timeout_seconds=0.3),
        cell(f"display({{'image/png': '{PNG}', 'text/plain': '<Figure>'}}, raw=True)"),
        cell("x", restart=True),
        DONE,
    ]
    task = await stack.run(turns, tools=TOOLS)

    *first, failed, late, plot, restarted = outputs(task)
    assert first == ["[no output]", "2\n6", "42"]
    assert "ZeroDivisionError" in failed and "The variables are kept" in late
    assert plot == "[image 1]" and PNG in json.dumps(task.requests[-1])
    assert "NameError" in restarted
    assert task.assert_succeeded() and b"+42" in task.result.patch.diff


async def test_it_is_offered_only_when_asked_for(stack):
    plain, added = await stack.run([DONE]), await stack.run([DONE], tools=TOOLS)

    names = [[t["function"]["name"] for t in task.requests[0]["tools"]] for task in (plain, added)]
    assert "run_code" not in names[0] and names[1] == [*names[0], "run_code"]


async def test_a_secret_is_masked_in_a_cells_output(stack):
    secret = "a-value-that-the-model-must-not-see"
    turns = [cell("import os; print(os.environ['V']); raise KeyError(os.environ['V'])"), DONE]
    task = await stack.run(turns, tools=TOOLS, secrets=[secret], sandbox={"env": {"V": secret}})

    assert "[secret]" in outputs(task)[0]
    assert secret not in json.dumps(task.requests) + str(task.events)


async def test_a_crash_of_the_agent_service_neither_repeats_a_cell_nor_loses_its_variables(stack):
    task = stack.start([cell("n = 0"), cell(f"n += 1\n{WAIT}n"), cell("n"), DONE], tools=TOOLS)
    await task.until("tool_output")
    await stack.agent.stop(signal.SIGKILL)
    await stack.exec_in(task.of("sandbox_changed")[0].sandbox_id, "touch /tmp/go")
    await stack.agent.start()
    await stack.channel.channel_ready()

    task.reconnect()
    await task.finish()

    assert outputs(task) == ["[no output]", "waiting\n1", "1"]


async def test_the_model_is_told_that_a_rebuilt_sandbox_has_its_files_and_no_variables(stack):
    turns = [cell("x = open('kept', 'w').write('a')"), cell(WAIT), cell("x"), cell("!cat kept")]
    task = stack.start([*turns, DONE], tools=TOOLS)
    await task.until("tool_output")

    await docker("rm", "--force", f"workcell-{task.of('sandbox_changed')[0].sandbox_id}")
    await task.finish()

    _, lost, after, files = outputs(task)
    assert "its outcome is unknown" in lost
    assert after.startswith("[The sandbox has been replaced") and "NameError" in after
    assert files == "a"


async def test_a_continued_task_has_the_variables_or_is_told_that_it_has_not(stack):
    first = await stack.run([cell("x = 5"), DONE], tools=TOOLS)

    [output] = outputs(await stack.run([cell("x"), DONE], continue_task_id=first.id))
    [forked] = outputs(await stack.run([cell("x"), DONE], continue_task_id=first.id))

    assert output == "5"
    assert "variables are gone" in forked


async def test_a_call_waits_for_approval_in_ask_mode(stack):
    task = stack.start([cell("6 * 7"), DONE], tools=TOOLS, permission_mode=pb.PERMISSION_MODE_ASK)

    needed = await task.until("input_needed")
    await task.answer(needed, approve=True)
    await task.finish()

    assert (needed.preview, outputs(task)) == ("6 * 7", ["42"])


async def test_the_command_line_adds_it_to_the_default_tools(stack, tmp_path):
    goal = stack.script([cell("6 * 7"), bash("true"), DONE])
    options = ["--run-code", "--no-upload", "--server", stack.agent.address]

    ended = await command.run(
        *(command.WORKCELL, "run", goal, *options),
        cwd=tmp_path,
        env=clean_environment(WORKCELL_TOKEN=TOKEN),
    )

    assert ended.code == 0, ended
    told = json.dumps(stack.model.requests_for(goal)[-1]["messages"])
    assert '"42"' in told and "[no output]" in told
    assert ">>> 6 * 7" in ended.out + ended.err
