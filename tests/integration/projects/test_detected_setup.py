"""The service works out the setup, and works it out again for the patch."""

import pytest

from tests.integration.verification.support import (
    FIX,
    NODE,
    PYTHON,
    assert_verdict,
    attempt,
    edit,
    package,
    write,
)
from tests.support.stack import DONE, bash, call, workspace
from tests.support.web import publish, serving
from tests.support.workspace import tar_of

TOOL = {
    "tool/package.json": package(name="tool", bin={"greet": "greet.js"}),
    "tool/greet.js": "#!/usr/bin/env node\nconsole.log('hello from the project')\n",
}
OFFLINE = {"NPM_CONFIG_OFFLINE": "true"}
NPM_LOCK = '{"name": "app", "lockfileVersion": 3, "packages": {"": {"name": "app"}}}'
NODE_FIX = edit("calc.js", "a - b", "a + b")


async def test_a_workspaces_tools_are_on_the_path_of_the_agent_and_the_checks(stack):
    files = NODE | TOOL | {"package.json": package(workspaces=["tool"])}
    turns = [bash("greet"), NODE_FIX]
    task = await attempt(
        stack, files, "greet && node --test", *turns, detect_setup=True, setup="greet", env=OFFLINE
    )

    result = assert_verdict(task, "verified")
    [detected] = task.of("setup_detected")
    assert [run.command for run in task.of("setup")[:3]] == [*detected.commands, "greet"]
    assert detected.commands[0] in task.told and not detected.toolchains
    assert "hello from the project" in result.trace[0].output
    assert result.patch.changed_files == ["calc.js"]


async def test_a_patch_that_breaks_a_manifest_is_not_verified(stack):
    files = PYTHON | {"pyproject.toml": "[tool.other]\n"}
    turns = [FIX, write({"pyproject.toml": "[tool"})]
    task = await attempt(stack, files, "python -c 'import calc'", *turns, detect_setup=True)

    assert "Not valid: pyproject.toml" in assert_verdict(task, "CHECKS_FAILED").error.message


async def test_a_file_that_only_the_service_read_counts_as_read_by_the_setup(stack):
    files = PYTHON | {"pyproject.toml": "[tool.other]\n"}
    task = await attempt(
        *(stack, files, "true", write({"pyproject.toml": "[tool.another]\n"})),
        detect_setup=True,
        setup='echo "key: $KEY"',
        setup_secrets={"KEY": "only-for-untouched-files"},
    )

    assert [run.output.strip() for run in task.of("setup")] == ["key: [secret]", "key:"]


@pytest.mark.slow
async def test_the_agent_cannot_name_a_new_host_in_a_manifest(stack, tmp_path):
    publish(tmp_path)
    with serving(tmp_path) as site:
        url = f"http://127.0.0.1:{site.server_port}/tiny-1.0-py3-none-any.whl"
        manifest = f'[project]\nname = "app"\ndependencies = ["tiny @ {url}"]\n'
        task = await attempt(
            *(stack, PYTHON, [], write({"pyproject.toml": manifest}), call("run_setup")),
            detect_setup=True,
            setup_allowed_hosts=["*"],
            env={"PIP_RETRIES": "0"},
        )

    assert "may not reach: 127.0.0.1" in task.result.trace[1].error and not site.requests


@pytest.mark.slow
async def test_a_cmake_project_is_built_with_the_patch(stack):
    files = {
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.10)\nproject(a C)\nenable_testing()\n"
        "add_executable(a a.c)\nadd_test(NAME adds COMMAND a)\n",
        "a.c": "int main(void) { return does not compile; }\n",
    }
    fix = edit("a.c", "does not compile", "0")
    task = await attempt(stack, files, "ctest --test-dir build", fix, detect_setup=True)

    assert assert_verdict(task, "verified").patch.changed_files == ["a.c"]


@pytest.mark.slow
async def test_a_patch_that_does_not_build_is_not_verified(stack):
    """The first build stops before it reads the file that the patch edits."""
    files = {
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.10)\nproject(a C)\n"
        "add_executable(a a.c b.c)\n",
        "a.c": "does not compile\n",
        "b.c": "int b = 1;\n",
    }
    task = await attempt(stack, files, "true", edit("b.c", "1", "2"), detect_setup=True)

    assert "does not compile" in assert_verdict(task, "CHECKS_FAILED").error.message


@pytest.mark.slow
async def test_a_patch_that_deletes_the_lock_file_is_not_verified(stack):
    files = {"package.json": package(), "package-lock.json": NPM_LOCK}
    turn = bash("rm package-lock.json")
    task = await attempt(stack, files, "true", turn, detect_setup=True, env=OFFLINE)

    assert "package-lock.json is gone" in assert_verdict(task, "CHECKS_FAILED").error.message


async def test_a_continuation_keeps_the_choice(stack):
    first = await stack.run([DONE], workspace=workspace({"package.json": "["}), detect_setup=True)
    second = await stack.run([bash("true"), DONE], continue_task_id=first.id)

    assert "package.json can't be parsed" in first.of("setup_detected")[0].notes[0]
    assert not second.assert_succeeded().of("setup_detected")


async def test_a_caller_can_ask_first(stack):
    archive = await stack.upload(tar_of({"go.mod": b"module a\ngo 1.22\n"}))
    before = await stack.sandboxes()
    default = (await stack.rpc("DetectSetup", artifact_id=archive)).setup

    assert (default.commands, default.toolchains) == (["go mod download"], ["go>=1.22"])
    assert (await stack.sandboxes()).keys() <= before.keys()
