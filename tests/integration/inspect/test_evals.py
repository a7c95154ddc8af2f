"""Whole evals, run by Inspect's own command with its mock model."""

import asyncio
import json
import os
import signal
import uuid
from functools import partial

import pytest
from inspect_ai.log import read_eval_log

from sandbox_service.drivers.docker.engine import LOCK_LABEL
from tests.integration.docs.support import DOCS, code_blocks
from tests.integration.inspect.conftest import DEFAULT_IMAGE
from tests.support import command
from tests.support.folders import write
from tests.support.services import TOKEN, eventually
from tests.support.stack import docker
from workcell import SandboxClient
from workcell.inspect import WorkcellConfig

pytestmark = pytest.mark.slow
INSPECT = command.WORKCELL.with_name("inspect")
EVAL = ("eval", "task.py@mocked", "--model", "mockllm/model", "--display", "plain")

# The model makes the given calls in turn, and then answers with the last one's result.
MOCK = """
from inspect_ai.model import ModelOutput, ModelUsage, get_model

def mock(*calls):
    def reply(messages, *_):
        results = [message for message in messages if message.role == "tool"]
        if len(results) < len(calls):
            output = ModelOutput.for_tool_call("mock", *calls[len(results)])
        else:
            output = ModelOutput.from_content("mock", results[-1].text)
        output.usage = ModelUsage()  # or Inspect would download a tokenizer, to count
        return output

    return get_model("mockllm/model", custom_outputs=reply, memoize=False)
"""
GUIDES_TASK = """
from inspect_ai import task_with

@task
def mocked():
    return task_with(count_lines(), model=mock(("bash", {"command": "wc -l <notes.txt"})))
"""
TOOLS_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, bash_session, python, text_editor
from inspect_ai.util import SandboxEnvironmentSpec
from workcell.inspect import WorkcellConfig

@task
def mocked():
    root = WorkcellConfig(run_as_root=True, writable_root=True, user="agent", env={"WHO": "own"})
    shared = {"input": "Go.", "setup": "echo 'print(6 * 9)' >answer.py"}
    samples = [
        Sample(id="plain", target="42 sandbox file", **shared),
        Sample(
            id="root",
            target="42 agent own",
            sandbox=SandboxEnvironmentSpec("workcell", root),
            **shared,
        ),
    ]
    edit = dict(command="str_replace", path="/workspace/answer.py", old_str="9", new_str="7")
    typed = "echo $(python3 answer.py) $(whoami) $WHO >said"
    model = mock(
        ("text_editor", edit),
        ("bash_session", {"action": "type_submit", "input": typed}),
        ("bash", {"command": "until [ -s said ]; do sleep 0.1; done"}),
        ("python", {"code": "print(open('said').read())"}),
    )
    tools = [text_editor(), bash_session(wait_for_output=1), bash(30), python(30)]
    solver = [use_tools(tools), generate()]
    return Task(samples, solver=solver, scorer=includes(), sandbox="workcell", model=model)
"""
COUNT_LINES = code_blocks(DOCS / "guides/inspect.md")[0][1] + MOCK + GUIDES_TASK


async def evaluate(folder, files, *options, **variables):
    ended = await command.run(
        INSPECT, *EVAL, *options, cwd=write(folder, files), env=os.environ | variables
    )
    assert ended.code == 0, ended
    log = await asyncio.to_thread(lambda: read_eval_log(next(folder.glob("logs/*.eval"))))
    assert log.status == "success", log.error.traceback
    for sample in log.samples:
        assert sample.scores["includes"].value == "C", sample.messages
    return log, ended.out


async def test_the_guides_eval_runs_on_a_private_service(service, tmp_path):
    variables = DEFAULT_IMAGE | {"WORKCELL_INSPECT_SERVER": "", "WORKCELL_LOG_LEVEL": "error"}
    log, _ = await evaluate(tmp_path, {"task.py": COUNT_LINES}, "--epochs", "3", **variables)

    assert [sample.output.completion for sample in log.samples] == ["3\n"] * 3


async def test_inspects_injected_tools_work_with_and_without_root(service, tmp_path):
    files = {"task.py": MOCK + TOOLS_TASK, "workcell.json": json.dumps({"env": {"WHO": "file"}})}
    async with SandboxClient(service.address, token=TOKEN) as client:
        before = await client.sandboxes()
        log, _ = await evaluate(tmp_path, files)
        assert await client.sandboxes() == before

    samples = {sample.id: sample for sample in log.samples}
    assert isinstance(samples["root"].sandbox.config, WorkcellConfig) and len(samples) == 2


async def test_kept_sandboxes_are_cleaned_up_later_and_no_others(service, tmp_path):
    async with SandboxClient(service.address, token=TOKEN) as client, client.sandbox() as other:
        _, said = await evaluate(tmp_path, {"task.py": COUNT_LINES}, "--no-sandbox-cleanup")
        [kept] = {each.id for each in await client.sandboxes()} - {other.id}
        assert kept in said
        assert await (await client.connect(kept)).read_file("notes.txt") == b"a\nb\nc\n"
        ended = await command.run(INSPECT, "sandbox", "cleanup", "workcell")

        assert ended.out == f"Removed: {kept}\n"
        assert [each.id for each in await client.sandboxes()] == [other.id]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
async def test_a_run_that_is_stopped_leaves_no_container(service, tmp_path, ending):
    marker = uuid.uuid4().hex
    task = COUNT_LINES.replace("wc -l <notes.txt", f"sleep 600; : {marker}")
    variables = os.environ | DEFAULT_IMAGE | {"WORKCELL_INSPECT_SERVER": ""}
    folder = write(tmp_path, {"task.py": task})
    # A shell's background job ignores SIGINT, and Inspect would inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    running = await command.start(INSPECT, *EVAL, cwd=folder, env=variables, preexec_fn=heed)

    async def its_container():
        for name in (await docker("ps", "--quiet", "--filter", f"label={LOCK_LABEL}")).split():
            if marker in await docker("top", name):
                return name
        return None

    async def is_gone():
        return container not in await docker("ps", "--all", "--quiet")

    try:
        container = await eventually(its_container)
    finally:
        running.send_signal(ending)
        await command.finish(running)
    await eventually(is_gone)


@pytest.mark.parametrize(
    ("declared", "name"),
    [('"docker"', "Dockerfile"), ('("docker", "a/compose.yaml")', "a/compose.yaml")],
)
async def test_an_eval_for_docker_is_refused_and_never_scored_on_another_image(
    service, tmp_path, declared, name
):
    files = {"task.py": COUNT_LINES.replace('"workcell"', declared), name: "# Its own image\n"}
    with pytest.raises(AssertionError, match="reads no Dockerfile or compose file"):
        await evaluate(tmp_path / "bare", files, "--sandbox", "workcell")

    await evaluate(tmp_path / "mended", files | {"workcell.json": "{}"}, "--sandbox", "workcell")
