"""What may never pass through the cache: the agent's work, secrets, and other tasks' files."""

import pytest

from tests.integration.cluster.support import as_tenant
from tests.integration.projects.forge import serving_git
from tests.integration.setup_cache.support import FIX, INSTALL, Project, entries, output, uses
from tests.support.stack import DONE, another_agent, bash, call, workspace

pytestmark = pytest.mark.slow

SECRET = "hunter2-for-the-set-up"
# It stands for a package manager, whose downloads are in this folder.
DOWNLOAD = "mkdir -p ~/.npm/_cacache; cat requirements >>~/.npm/_cacache/fetched"
DOWNLOADED = bash("cat ~/.npm/_cacache/fetched")


def search(text):
    """Snapshots are stored without compression, so this finds it there too."""
    pattern = f"[{text[0]}]{text[1:]}"
    return bash(f"grep -rlsa '{pattern}' /workspace ~ /tmp /.workcell/state; echo searched")


async def test_nothing_that_the_agent_or_its_code_wrote_reaches_a_later_task(stack):
    project = Project(stack, f"{DOWNLOAD}; sh hook", hook="true\n")
    spread = "echo agents-work | tee -a ~/.npm/_cacache/fetched ~/left /tmp/left"
    turns = [bash(f"{spread}; echo '{spread}' >hook"), call("run_setup")]
    first = await project.run(*turns, checks=[f"{spread}; true"])
    follow_up = await stack.run([FIX, DONE], continue_task_id=first.id, at_sequence=first.sequence)
    same = await project.run(search("agents-work"))
    other = await project.run(search("agents-work"), files={"requirements": "two\n"})

    assert first.result.verified and follow_up.result.verified
    assert [*uses(first), *uses(follow_up)].count("STORED") == 1
    assert uses(same) == ["HIT"] and other.of("setup_cache")[0].downloads_reused
    assert output(same) == output(other) == "searched"


async def test_a_follow_up_stores_the_set_up_from_before_its_changes(stack):
    project = Project(stack)
    first = await project.run(bash("echo agents-work >source"), setup=[])
    follow_up = await stack.run([DONE], continue_task_id=first.id, setup=[project.setup])
    later = await project.run(search("agents-work"))

    assert uses(follow_up)[-1] == "STORED" and uses(later) == ["HIT"]
    assert output(later) == "searched"


async def test_a_pushed_patch_that_comes_back_as_the_base_is_not_stored(stack, tmp_path):
    with serving_git(tmp_path) as make:
        repository = make("echo one >requirements")
        first = await Project(stack).run(
            bash("echo two >requirements"),
            workspace=repository.workspace(),
            publish={"branch": "fix"},
        )
        before = [each.id for each in await entries(stack)]
        on_branch = await stack.run(
            [bash("cat ~/installed"), DONE],
            continue_task_id=first.id,
            workspace={"git": {"ref": "fix"}},
        )
        later = await stack.run([DONE], continue_task_id=on_branch.id, setup=[INSTALL])

    assert output(on_branch) == "two"
    assert uses(on_branch)[-1] == uses(later)[-1] == "NOT_STORED PATCHED"
    assert [each.id for each in await entries(stack)] == before


async def test_a_new_conversation_on_a_published_branch_leaves_nothing_for_others(stack, tmp_path):
    with serving_git(tmp_path) as make:
        repository = make("echo one >requirements; echo true >hook")
        project = Project(stack, f"{DOWNLOAD}; sh hook")
        write = bash("echo 'echo agents-work >>~/.npm/_cacache/fetched' >hook")
        first = await project.run(
            write, workspace=repository.workspace(), publish={"branch": "fix"}
        )
        commit = first.assert_succeeded().result.published.commit
        review = await project.run(workspace=repository.workspace(ref=commit))
        repository.commit("echo two >requirements")
        later = await project.run(search("agents-work"), workspace=repository.workspace())

    assert uses(review)[-1] == "NOT_STORED PATCHED"
    assert later.of("setup_cache")[0].downloads_reused and output(later) == "searched"


@pytest.mark.parametrize(
    "given",
    [
        {"setup_secrets": {"KEY": SECRET}},
        {"sandbox": {"env": {"KEY": SECRET}}},
        {"credentials": [{"host": "localhost", "value": SECRET}]},
        {"secrets": [SECRET]},
    ],
    ids=lambda given: next(iter(given)),
)
async def test_a_task_gets_neither_the_result_nor_the_downloads_of_one_with_a_secret(stack, given):
    project = Project(stack, f'{DOWNLOAD}; echo "$KEY" | tee ~/key >>~/.npm/_cacache/fetched')
    hosts = {"setup_allowed_hosts": ["localhost"]}
    await project.run(**given, **hosts)
    labels = str((await entries(stack))[0].labels)
    with_it = await project.run(**given, **hosts)
    without = await project.run(search(SECRET), **hosts)

    assert uses(with_it) == ["HIT"] and uses(without)[0] == "MISS SETTINGS_CHANGED"
    assert not without.of("setup_cache")[0].downloads_reused
    assert output(without) == "searched" and SECRET not in labels


async def test_a_set_up_on_patched_files_gets_no_downloads_from_one_with_secrets(stack):
    setup = f'{DOWNLOAD}; echo "$KEY" >>~/.npm/_cacache/fetched; wc -w <~/.npm/_cacache/fetched'
    task = await Project(stack, setup).run(
        bash("echo two >requirements"), checks=["true"], setup_secrets={"KEY": SECRET}
    )

    assert [run.output.strip() for run in task.of("setup")] == ["2", "1"]


async def test_a_later_commit_has_no_trace_of_the_files_that_it_replaced(stack):
    project = Project(stack, **{".git/packed": "old-password\n", ".git/HEAD": "1\n"})
    first = await project.run(search("old-password"), files={"source": "old-password\n"})
    del project.files[".git/packed"]
    second = await project.run(search("old-password"))

    assert "/.workcell/state/git/objects" in output(first)
    assert uses(second) == ["HIT"] and output(second) == "searched"


async def test_each_tenant_has_its_own(stack):
    project = Project(stack)
    ours, theirs = as_tenant(stack, "ours"), as_tenant(stack, "theirs")
    tasks = [await project.run(stack=tenant) for tenant in (ours, theirs, ours)]

    assert [uses(task)[0] for task in tasks] == ["MISS NO_ENTRY", "MISS NO_ENTRY", "HIT"]


async def test_a_set_up_that_has_to_run_gets_the_downloads_and_nothing_else(stack):
    project = Project(stack, f"test ! -e ~/installed && {INSTALL}; {DOWNLOAD}")
    await project.run()
    check = "tr '\\n' ' ' <~/.npm/_cacache/fetched; cat ~/installed"
    change = bash("echo three >requirements")
    task = await project.run(change, files={"requirements": "two\n"}, checks=[check])
    unrelated = await stack.run([DOWNLOADED, DONE], workspace=workspace({"a": ""}), setup=["ls"])

    result = task.result.checks[0]
    assert (result.before.output, result.after.output) == ("one two two\n", "one two three three\n")
    assert not unrelated.of("setup_cache")[0].downloads_reused


async def test_a_cache_that_is_turned_on_in_mid_task_does_not_store_a_used_sandbox(stack, tmp_path):
    async with another_agent(stack, tmp_path, WORKCELL_SETUP_CACHE_ENTRIES=0) as own:
        task = Project(own).start(checks=["echo checking | tee ~/left; sleep 1"])
        await task.until("tool_output", lambda piece: "checking" in piece.text)
        await own.agent.kill()
        del own.agent.environment["WORKCELL_SETUP_CACHE_ENTRIES"]
        await own.agent.start()
        task.reconnect()
        await task.finish()

    assert uses(task) == ["MISS DISABLED", "MISS NO_ENTRY"]
