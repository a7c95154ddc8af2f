"""When an earlier setup's result stands in for running it, and when it must not."""

import asyncio
from urllib.parse import urlsplit

import pytest

from agent_service.request_rules import basic_credential
from tests.integration.cluster.support import Pause
from tests.integration.projects.forge import WRITER, serving_git
from tests.integration.setup_cache.support import (
    CHECK,
    FIX,
    GONE,
    INSTALL,
    STAMP,
    Project,
    delete_newest_entry,
    lose_sandbox,
    output,
    uses,
)
from tests.support.services import DEBIAN_IMAGE
from tests.support.stack import DONE, another_agent, bash, call

pytestmark = pytest.mark.slow

FIRST = ["MISS NO_ENTRY", "STORED"]


@pytest.mark.contract
async def test_a_verification_a_later_task_and_a_follow_up_all_start_from_one_run(stack):
    project = Project(stack)
    first = await project.run(FIX, STAMP, checks=[CHECK])
    second = await project.run(FIX, STAMP, checks=[CHECK])
    kept = await stack.run([bash("echo more >>source"), STAMP, DONE], continue_task_id=second.id)
    rebuilt = await stack.run([bash("cat source ~/stamp"), DONE], continue_task_id=second.id)

    tasks = (first, second, kept, rebuilt)
    assert [uses(task) for task in tasks] == [[*FIRST, "HIT"], ["HIT"] * 2, ["HIT"], ["HIT"] * 2]
    assert [len(task.of("setup")) for task in tasks] == [1, 0, 0, 0]
    assert all(task.result.verified for task in tasks)
    assert output(first) == output(second) == output(kept)
    assert output(rebuilt) == f"fixed\n{output(first)}"


async def test_a_follow_up_needs_its_tokens_only_once_the_set_up_has_to_run(stack, tmp_path):
    with serving_git(tmp_path) as make:
        repository = make("echo 1 >notes")
        project = Project(stack, f"curl -fsS --noproxy none {repository.url}/HEAD")
        host = f"http://{urlsplit(repository.url).netloc}"
        credential = {"host": host, "value": f"Basic {basic_credential(WRITER)}"}
        first = await project.run(
            checks=["true"], credentials=[credential], setup_allowed_hosts=["127.0.0.1"]
        )
        repository.writers = {"the-next-token"}
        edit = await stack.run([FIX, DONE], continue_task_id=first.id)
        addition = await stack.run([bash("echo 1 >new"), DONE], continue_task_id=edit.id)

    assert edit.result.verified and {*uses(edit)} == {"HIT"} and not edit.of("setup")
    assert addition.result.error.reason == "SETUP_FAILED"
    assert "send a fresh one" in addition.result.error.message


async def test_what_a_cached_set_up_wrote_stays_out_of_a_later_commits_patch(stack):
    setup = "sed -i s/none/set/ settings; mkdir made; echo 1 >made/first; rm doomed"
    project = Project(stack, setup, settings="none\n2\n3\n4\n5\n", doomed="1\n")
    await project.run()
    edit = bash(
        "sed -i s/5/five/ settings; echo 2 >made/second; cat settings source; ls made doomed"
    )
    task = await project.run(edit, files={"source": "later\n"})

    assert uses(task) == ["HIT"]
    assert output(task).split()[:6] == ["set", "2", "3", "4", "five", "later"]
    assert task.result.patch.changed_files == ["made/second", "settings"]
    assert b"set\n" not in task.result.patch.diff


async def test_a_later_commit_gets_its_own_files_and_history(stack, tmp_path):
    with serving_git(tmp_path) as make:
        repository = make("echo one >requirements; echo broken >source; echo 1 >notes")
        project = Project(stack, f"{INSTALL}; touch .git/hooks/from-the-set-up")
        first = await project.run(STAMP, workspace=repository.workspace())
        commit = repository.commit("echo 2 >notes")
        look = "git diff-index --quiet HEAD && git fsck --no-dangling && git rev-parse HEAD"
        look = bash(f"{look}; cat notes ~/stamp; ls .git/hooks")
        second = await project.run(look, FIX, workspace=repository.workspace(), checks=[CHECK])

    assert uses(second) == ["HIT", "HIT"] and second.result.verified
    assert second.result.trace[0].output.split() == [commit, "2", output(first), "from-the-set-up"]
    assert second.result.patch.changed_files == ["source"]


async def test_a_set_up_that_reads_gits_history_serves_only_the_same_commit(stack, tmp_path):
    with serving_git(tmp_path) as make:
        repository = make("echo 1 >notes")
        project = Project(stack, "git rev-parse HEAD >~/stamp")
        await project.run(workspace=repository.workspace())
        again = await project.run(workspace=repository.workspace())
        commit = repository.commit("echo 2 >notes")
        later = await project.run(STAMP, workspace=repository.workspace())

    assert uses(again) == ["HIT"]
    assert "git's history" in later.of("setup_cache")[0].message and output(later) == commit


async def test_any_difference_that_the_set_up_could_see_is_a_miss(stack):
    project = Project(stack, **{".gitignore": "a\n"})
    await project.run()
    differences = [
        {"requirements": "two\n"},
        {"added": "\n"},
        {"source": GONE},
        {"source": ""},
        {".gitignore": "b\n"},
    ]
    tasks = [await project.run(files=files) for files in differences]
    back = await project.run(bash("cat ~/installed"), files={"source": "other\n"})

    assert [uses(task) for task in tasks] == [["MISS FILES_CHANGED", "STORED"]] * len(tasks)
    assert tasks[0].of("setup_cache")[0].message.endswith(": requirements.")
    assert uses(back) == ["HIT"] and output(back) == "one"


async def test_another_image_under_the_same_name_is_a_miss(stack, build_image):
    project = Project(stack, "echo $EDITION >~/stamp")
    name = build_image(f"FROM {DEBIAN_IMAGE}\nENV EDITION=1")
    await project.run(sandbox={"image": name})
    build_image(f"FROM {DEBIAN_IMAGE}\nENV EDITION=2", name)
    task = await project.run(STAMP, sandbox={"image": name})

    assert uses(task) == ["MISS SETTINGS_CHANGED", "STORED"] and output(task) == "2"


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("cp source ~/built", "echo other >source"),
        ("test -e flag || echo broken >~/built", "touch flag"),
        ("test -x source || echo broken >~/built", "chmod +x source"),
        ("test -s source && echo broken >~/built; true", ": >source"),
        ("test $(stat -c %s source) = 7 && echo broken >~/built; true", "echo longer >>source"),
        ("sh prepare.sh", "echo longer >>source"),
    ],
)
async def test_a_patch_that_the_set_up_could_see_is_not_verified_by_its_old_result(
    stack, setup, change
):
    script = '[ -n "$(find . -name source -size +8c)" ] || echo broken >~/built\n'
    project = Project(stack, setup, **{"prepare.sh": script})
    task = await project.run(bash(change), checks=["grep broken ~/built"])

    assert task.result.checks[0].before.passed and task.result.error.reason == "CHECKS_FAILED"
    assert uses(task)[:3] == [*FIRST, "MISS FILES_CHANGED"]


async def test_a_rebuilt_sandbox_starts_from_the_cache_or_runs_the_set_up_if_that_has_gone(stack):
    pauses = [Pause(STAMP), Pause(STAMP)]
    task = Project(stack).start(STAMP, pauses[0], STAMP, pauses[1], STAMP)
    for pause in pauses:
        await task.until("sandbox_changed", lambda change: change.state == 1)
        await pause.asked.wait()
        if pause is pauses[1]:
            await delete_newest_entry(stack)
        await lose_sandbox(task)
        pause.go.set()
    trace = (await task.finish()).assert_succeeded().result.trace

    assert uses(task) == [*FIRST, "HIT", *FIRST]
    assert trace[0].output == trace[2].output != trace[4].output


async def test_tasks_that_start_together_run_it_once_for_each_result(stack):
    project = Project(stack, f"sleep 1; {INSTALL}")
    commits = [{}, {}, {"source": "a\n"}, {"requirements": "two\n"}, {"requirements": "two\n"}]
    tasks = await asyncio.gather(*(project.run(STAMP, files=files) for files in commits))

    stamps = [output(task) for task in tasks]
    assert len({*stamps[3:]}) == 1 and not {*stamps[:3]} & {*stamps[3:]}
    assert stamps[0] == stamps[1]
    assert sum(len(task.of("setup")) for task in tasks) == len({*stamps}) <= 3


async def test_a_cancelled_task_hands_the_set_up_to_one_of_those_that_wait(stack):
    project = Project(stack, f"echo begun; sleep 2; {INSTALL}")
    first = project.start()
    await first.until("tool_output")
    others = asyncio.gather(project.run(STAMP), project.run(STAMP))
    await asyncio.sleep(1)
    await stack.rpc("CancelTask", task_id=first.id)

    assert sorted(map(uses, await others)) == [["HIT"], FIRST]


@pytest.mark.parametrize(
    ("setup", "fields", "reason"),
    [
        ("setsid sleep 300 >/dev/null 2>&1 &", {}, "PROCESSES_RUNNING"),
        ("setsid sleep 300 &", {"setup_secrets": {"KEY": "a-secret-value"}}, "PROCESSES_RUNNING"),
        ("touch /dev/shm/state", {}, "SHARED_MEMORY"),
    ],
)
async def test_a_set_up_that_leaves_more_than_files_is_not_cached(stack, setup, fields, reason):
    project = Project(stack, setup)
    tasks = await asyncio.gather(project.run(**fields), project.run(**fields))

    assert [uses(task) for task in tasks] == [["MISS NO_ENTRY", f"NOT_STORED {reason}"]] * 2


async def test_a_failed_set_up_is_not_cached(stack):
    project = Project(stack, f"{INSTALL}; false")
    for task in await asyncio.gather(project.run(), project.run()):
        assert uses(task) == ["MISS NO_ENTRY"] and task.result.error.reason == "SETUP_FAILED"


async def test_services_start_in_a_sandbox_from_the_cache(stack):
    project = Project(stack)
    service = {"command": "echo $$ >>/tmp/started; sleep 300", "ready": "test -s /tmp/started"}
    checks = [CHECK, "test $(wc -l </tmp/started) = 1 && kill -0 $(cat /tmp/started)"]
    task = await project.run(FIX, services=[service], checks=checks)

    assert task.result.verified and uses(task) == [*FIRST, "HIT"]


async def test_no_setup_cache_neither_reads_nor_fills_it(stack):
    project = Project(stack)
    before = await project.run(FIX, checks=[CHECK], no_setup_cache=True)
    filling = await project.run(STAMP)
    after = await project.run(STAMP, call("run_setup"), no_setup_cache=True)

    assert uses(before) == uses(after) == ["MISS DISABLED"] * 2 and before.result.verified
    assert uses(filling) == FIRST and output(filling) != after.result.trace[0].output


async def test_a_task_with_no_set_up_never_asks_the_cache(stack):
    task = await Project(stack).run(FIX, setup=[], detect_setup=True, checks=["grep fixed source"])

    assert task.result.verified and not uses(task)


async def test_a_restarted_service_neither_repeats_the_set_up_nor_stores_what_came_after(
    stack, tmp_path
):
    project = Project(stack, "echo ran >>~/runs; echo waiting; sleep 1")
    check = "echo check >>~/runs; echo checking; sleep 1"
    async with another_agent(stack, tmp_path) as own:
        task = project.start(checks=[check], stack=own)
        for moment in ("waiting", "checking"):
            await task.until("tool_output", lambda piece, moment=moment: moment in piece.text)
            if moment == "checking":
                await delete_newest_entry(stack)
            await own.agent.kill()
            await own.agent.start()
            task.reconnect()
        await task.finish()
        later = await project.run(bash("cat ~/runs"), stack=own)

    assert uses(task)[:2] == FIRST and uses(task).count("STORED") == 1
    assert uses(later) == FIRST and output(later) == "ran"
