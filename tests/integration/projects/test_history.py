"""A folder's repository, as the model, the setup and the checks have it."""

import pytest

from tests.support import command
from tests.support.folders import commit, git, repository, write
from tests.support.services import TOKEN, clean_environment
from tests.support.stack import DONE, bash
from workcell._client.folder import pack
from workcell.agent import v1 as pb

CLEAN = 'test -z "$(git status --porcelain)"'


@pytest.fixture
def project(tmp_path):
    folder = repository(tmp_path / "project", {"a": "1\n", "pkg/b": "1\n", ".gitignore": "dist/\n"})
    git(folder, "tag", "--annotate", "--message", "First", "v1")
    commit(folder, "Second", {"a": "2\n"})
    return folder


async def run(stack, folder, *turns, **fields):
    with pack(folder) as packed:
        packed.archive.seek(0)
        workspace = pb.Workspace(artifact_id=await stack.upload(packed.archive.read()))
    return await stack.run([*turns, DONE], workspace=workspace, max_check_rounds=1, **fields)


async def test_the_model_the_setup_and_the_checks_have_git(stack, project):
    look = "git log --format=%s; git blame -s a | cut -d' ' -f2-; git status -s; git diff --numstat"
    task = await run(
        stack,
        write(project, {"pkg/b": "mine\n"}),
        bash(f"{look}; echo spoilt >a; git checkout -- a; cat a; echo 3 >a"),
        setup=["git describe"],
        checks=["git ls-files --error-unmatch a && git diff --quiet HEAD a && grep 3 a"],
    )

    result = task.assert_succeeded().result
    assert result.trace[0].output == "Second\nStart\n1) 2\n M pkg/b\n1\t1\tpkg/b\n2"
    assert "a git repository, with 2 commits of history" in task.of("context_added")[0].text
    assert [run.output[:5] for run in task.of("setup")] == ["v1-1-", "v1-2-"]
    assert (result.verified, result.patch.changed_files) == (True, ["a"])


@pytest.mark.slow
async def test_the_patch_is_the_same_whatever_the_agent_does_with_git(stack, project):
    async def patch(*commands):
        turns = [bash(f"set -e; {each}") for each in commands]
        result = (await run(stack, project / "pkg", *turns)).assert_succeeded().result
        assert not any("exit code" in step.output for step in result.trace), result.trace
        return result.patch.diff

    edit = r"printf '2\r\n' >b; echo new >new; mkdir dist; echo x >dist/out"
    plain = await patch(edit)
    assert b"+new" in plain and b"dist" not in plain
    assert plain == await patch(
        "echo new | tee .git/info/exclude >.git/info/outer-ignore",
        edit,
        "git stash --all; git stash pop; git checkout -b other; git add -f .; git commit -m Mine",
        "git checkout HEAD~",
        "git checkout other; git reset HEAD~; git gc --prune=now",
        "echo '* text eol=lf' >.git/info/attributes; git add .",
    )
    assert plain == await patch("rm -rf .git", edit)


@pytest.mark.slow
async def test_a_setup_keeps_its_secrets_unless_it_looks_at_the_commit(stack, project):
    git(project, "checkout", "--detach")

    async def attempt(uses_git):
        fields = {"setup": [f'{uses_git}; test -n "$KEY"'], "setup_secrets": {"KEY": "hunter22"}}
        return (await run(stack, project, bash("echo 3 >a"), checks=[CLEAN], **fields)).result

    assert (await attempt("git config --global a.b c; git config core.hooksPath .husky")).verified
    assert (await attempt("git rev-parse HEAD")).error.reason == "SETUP_FAILED"


@pytest.mark.slow
async def test_the_patch_is_committed_in_submodules_and_filtered_files(stack, project, tmp_path):
    git(project, "submodule", "add", repository(tmp_path / "library", {"lib": "1\n"}), "vendor")
    commit(project, "Add", {".gitattributes": "*.bin filter=crypt\n", "data.bin": "stored\n"})
    change = "echo 2 | tee vendor/lib data.bin; rm -r a pkg; mkdir a; touch a/in; ln -s a pkg"
    committed = "git -C vendor show HEAD:lib | grep 2 && git show HEAD:data.bin | grep 2"
    task = await run(
        stack,
        write(project, {"data.bin": "on disk\n"}),
        bash(change),
        checks=[f"{CLEAN} && {committed} && git ls-tree HEAD vendor | grep ^160000"],
    )

    assert task.assert_succeeded().result.verified


async def test_applying_to_a_part_heeds_the_rules_above_and_loses_no_work(stack, project, tmp_path):
    write(project, {"pkg/b": "mine\n"})
    goal = stack.script([bash("git stash; mkdir dist; touch dist/new.js new.js"), DONE])
    ended = await command.run(
        *(command.WORKCELL, "run", goal, "-C", "pkg", "--apply", "--server", stack.agent.address),
        cwd=project,
        env=clean_environment(WORKCELL_DATA_DIR=tmp_path / "data", WORKCELL_TOKEN=TOKEN),
    )

    assert ended.code == 0, ended
    assert sorted(path.name for path in (project / "pkg").iterdir()) == ["b", "new.js"]
    await command.run("sh", "-c", ended.err.partition("To undo the patch: ")[2], cwd=project)
    assert (project / "pkg/b").read_text() == "mine\n"
