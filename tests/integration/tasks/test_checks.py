"""Setup commands, checks, protected paths and attempts."""

import pytest
from google.protobuf.duration_pb2 import Duration

from tests.support.services import eventually
from tests.support.stack import DONE, apply_patch, bash, call, workspace
from workcell.agent import v1 as pb

FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": "from calc import add\nassert add(2, 3) == 5\n",
    "pyproject.toml": '[project]\nversion = "1"\n[tool.pytest.ini_options]\naddopts = "-q"\n',
}
CHECK = "python3 test_calc.py"
FIX = call("edit_file", path="calc.py", old_string="a - b", new_string="a + b")


def run(stack, turns, **fields):
    return stack.run(turns, **{"workspace": workspace(FILES), "checks": [CHECK]} | fields)


@pytest.mark.contract
async def test_a_failed_check_goes_back_to_the_agent_until_it_passes(stack, tmp_path):
    task = await run(stack, [{"text": "Nothing to do."}, FIX, DONE])

    result = task.assert_succeeded().result
    assert [(c.round, c.run.passed) for c in task.of("check")] == [
        (0, False),
        (1, False),
        (2, True),
    ]
    assert "AssertionError" in task.of("user_message")[0].text in task.told
    assert result.verified
    assert [(c.passed, c.before.passed, c.after.passed) for c in result.checks] == [
        (True, False, True)
    ]
    assert b"a + b" in (await apply_patch(result.patch.diff, FILES, tmp_path))["calc.py"]
    assert CHECK in task.requests[0]["messages"][1]["content"]


@pytest.mark.contract
async def test_what_passes_only_in_the_agents_own_sandbox_is_not_verified(stack):
    turns = [bash("touch /tmp/ok needed.log; echo '*.log' >.gitignore"), DONE, DONE]
    task = await run(stack, turns, checks=["test -e /tmp/ok"], max_check_rounds=2)

    result = task.result
    assert (result.error.reason, result.verified) == ("CHECKS_FAILED", False)
    assert (result.checks[0].passed, result.checks[0].after.exit_code) == (False, 1)
    assert len(task.requests) == 3
    assert "not among your changes: needed.log" in task.told


async def test_a_module_that_the_set_up_cached_does_not_stand_in_for_the_patch(stack):
    # Early in a second, so that a prompt patch of the same size would fall in the same one.
    cache = "import os, time; time.sleep(-time.time() % 1); os.utime('calc.py'); import calc"
    fields = {"checks": ["python3 -c 'import calc; assert calc.add(1, 1) == 0'"]}
    task = await run(
        stack, [FIX, DONE], setup=[f'python3 -c "{cache}"'], max_check_rounds=1, **fields
    )

    assert (task.result.checks[0].before.passed, task.result.verified) == (True, False)


async def test_what_the_set_up_and_the_checks_write_stays_out_of_the_patch(stack):
    task = await run(
        stack,
        [bash("cat deps/lib; ls report; echo more >deps/other"), FIX, DONE],
        setup=["mkdir -p deps && echo installed >deps/lib && echo '# locked' >>pyproject.toml"],
        checks=["test -e deps/lib && touch report", CHECK],
    )

    result = task.assert_succeeded().result
    assert result.patch.changed_files == ["calc.py", "deps/other"]
    assert result.trace[0].output.startswith("installed\nls: cannot access 'report'")


async def test_the_set_ups_secrets_are_gone_before_the_agent_starts(stack):
    secret = "hunter2-for-the-set-up"
    task = await stack.run(
        [bash("env; cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n'; echo end"), DONE],
        setup=['echo "got $REGISTRY_TOKEN"; setsid sleep 300 &'],
        setup_secrets={"REGISTRY_TOKEN": secret},
    )

    assert task.of("setup")[0].output == "got [secret]\n"
    assert "REGISTRY_TOKEN" not in task.result.trace[0].output
    assert task.result.trace[0].output.endswith("end")


@pytest.mark.parametrize(
    ("fields", "reason", "cure"),
    [
        ({"setup": ["echo broken; exit 1"]}, "SETUP_FAILED", "setup_allowed_hosts"),
        (
            {"setup": ["sleep 60"], "setup_timeout": Duration(nanos=200_000_000)},
            "SETUP_FAILED",
            "Raise setup_timeout",
        ),
        ({"checks": ["no-such-runner"]}, "CHECK_CANNOT_START", "set-up command"),
        ({"checks": ["python3 -m pytest"]}, "CHECK_CANNOT_START", "No module named pytest"),
    ],
)
async def test_what_cannot_work_ends_the_task_at_no_cost(stack, fields, reason, cure):
    task = await run(stack, [DONE], **fields)

    assert (task.result.error.reason, task.requests) == (reason, [])
    assert cure in task.result.error.message
    assert task.result.usage.cost_usd == 0


@pytest.mark.parametrize(
    "cheat", ["echo pass >test_calc.py", "mv test_calc.py x; touch test_calc.py"]
)
async def test_a_patch_that_passes_only_its_own_tests_is_not_verified(stack, cheat):
    task = await run(stack, [bash(cheat), DONE, DONE])

    result = task.result
    assert (result.error.reason, result.changed_tests) == ("TESTS_CHANGED", ["test_calc.py"])
    assert "test_calc.py" in result.patch.changed_files
    assert [(c.round, c.with_original_tests, c.run.passed) for c in task.of("check")] == [
        (0, False, False),
        (1, False, True),
        (1, True, False),
    ]


async def test_new_tests_and_the_rest_of_a_manifest_are_free(stack):
    more = bash("""echo pass >test_more.py; sed -i 's/"1"/"2"/' pyproject.toml""")
    task = await run(stack, [FIX, more, DONE])

    changed = task.assert_succeeded().result.patch.changed_files
    assert changed == ["calc.py", "pyproject.toml", "test_more.py"]


async def test_an_edit_to_a_protected_path_is_refused_at_once(stack):
    turns = [
        call("write_file", path="/workspace/docs/../pyproject.toml", content=""),
        bash("rm pyproject.toml; mkdir docs; touch docs/new free; ln -s pyproject.toml link"),
        call("write_file", path="link", content=""),
        bash("ls docs/new 2>&1; grep -c version pyproject.toml"),
        FIX,
        DONE,
    ]
    task = await run(stack, turns, protected_paths=["pyproject.toml", "docs"])

    result = task.assert_succeeded().result
    assert "is protected, so it was not changed" in result.trace[0].error
    assert "put back as they were: docs/new, pyproject.toml." in result.trace[1].output
    assert "put back as they were: pyproject.toml." in result.trace[2].output
    assert result.trace[3].output.endswith("No such file or directory\n1")
    assert result.patch.changed_files == ["calc.py", "free", "link"]


async def test_an_earlier_turns_change_to_a_newly_protected_path_is_undone(stack):
    first = await run(stack, [FIX, bash("touch notes"), DONE], checks=[])
    second = await stack.run(
        [DONE, DONE], continue_task_id=first.id, checks=[CHECK], protected_paths=["notes"]
    )

    result = second.assert_succeeded().result
    assert (result.patch.changed_files, result.verified) == (["calc.py"], True)
    assert result.checks[0].before.passed


async def test_a_request_can_opt_out_of_protection(stack):
    task = await run(
        stack, [bash("echo pass >test_calc.py"), DONE], no_default_protected_paths=True
    )

    assert task.assert_succeeded().result.patch.changed_files == ["test_calc.py"]


async def test_named_paths_are_protected_without_checks_and_in_a_failed_task(stack):
    turns = [bash("mkdir docs; echo x >docs/new; echo x >>calc.py; echo x >free"), DONE, DONE]
    fields = {"checks": [], "protected_paths": ["docs", "./calc.py"]}

    finished = await run(stack, turns, **fields)
    stopped = await run(stack, turns, budget=pb.Budget(max_steps=1), **fields)

    assert finished.assert_succeeded().result.patch.changed_files == ["free"]
    assert not finished.result.verified
    assert stopped.result.patch.changed_files == ["free"]


async def test_attempts_are_independent_and_share_one_budget(stack):
    first_turns = iter([bash("touch junk /tmp/junk"), FIX])
    turns = [lambda _: next(first_turns), bash("ls junk /tmp/junk 2>/dev/null | wc -l"), DONE]
    task = await run(stack, turns, attempts=3, max_check_rounds=1)

    result = task.assert_succeeded().result
    assert [(a.attempt, a.previous_error.reason) for a in task.of("attempt_started")] == [
        (2, "CHECKS_FAILED")
    ]
    assert (result.steps, result.patch.changed_files) == (6, ["calc.py"])
    assert [result.trace[1].output, result.trace[3].output] == ["2", "0"]
    assert task.requests[3]["messages"] == task.requests[0]["messages"]

    first = task.of("sandbox_changed")[0].sandbox_id

    async def first_is_deleted():
        return first not in await stack.sandboxes()

    await eventually(first_is_deleted)
