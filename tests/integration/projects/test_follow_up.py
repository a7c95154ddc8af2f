"""A continuation that brings a new workspace."""

import io
import tarfile

import pytest

from tests.integration.projects.forge import WRITER, serving_git
from tests.support.stack import DONE, apply_patch, bash, refusal, workspace
from workcell.agent import v1 as pb

LINES = "".join(f"{number}\n" for number in range(1, 10))
FIX = [bash("sed -i s/^1$/one/ list"), DONE]
slow = pytest.mark.slow


@pytest.fixture
def repository(tmp_path):
    with serving_git(tmp_path) as make:
        yield make("seq 9 >list; echo '*.bat text eol=crlf' >.gitattributes; seq 9 >run.bat")


def on(ref):
    return {"git": {"ref": ref}}


async def test_changes_are_merged_and_the_patch_is_against_the_new_base(stack, tmp_path):
    first = await stack.run(
        [bash("sed -i s/^1$/one/ list; echo a >taken; printf '\\0' >new; chmod +x new"), DONE],
        workspace=workspace({"list": LINES, "old": ""}),
        checks=["cat list"],
    )
    newer = {"moved": LINES.replace("9", "nine"), "taken": "a\n"}
    second = await stack.run(
        [bash("ls; test -x new && echo b >more"), DONE],
        continue_task_id=first.id,
        workspace=workspace(newer),
        checks=["cat moved"],
    )

    result = second.assert_succeeded().result
    assert result.verified and result.trace[0].output == "moved\nnew\ntaken"
    assert first.goal in second.told and "replaced by a newer one" in second.told
    assert result.turn_patch.changed_files == ["more"]
    assert await apply_patch(result.patch.diff, newer, tmp_path) == {
        "moved": newer["moved"].replace("1", "one").encode(),
        "taken": b"a\n",
        "new": b"\0",
        "more": b"b\n",
    }


async def test_a_conflict_is_shown_and_must_be_resolved(stack):
    first = await stack.run(
        [bash("sed -i s/^1$/one/ list; printf '\\0a' >image; echo b >>gone"), DONE],
        workspace=workspace({"list": LINES, "image": "\0", "gone": "a\n"}),
    )
    newer = workspace({"list": LINES.replace("1", "uno"), "image": "\0b"})
    stubborn = await stack.run(
        [DONE, bash("mv list moved"), DONE, DONE], continue_task_id=first.id, workspace=newer
    )
    resolve = "rm moved gone*; echo both >list; mv image.workcell-conflict image"
    resolved = await stack.run([bash(resolve), DONE], continue_task_id=stubborn.id)

    assert stubborn.of("rebased")[0].conflicts == ["gone", "image", "list"]
    opening = str(stubborn.requests[0]["messages"])
    assert r"<<<<<<< your-changes\none\n" in opening and r"uno\n>>>>>>> new-workspace" in opening
    assert stubborn.result.error.reason == "UNRESOLVED_CONFLICTS"
    assert "gone.workcell-conflict, image.workcell-conflict, moved" in stubborn.result.error.message
    assert resolved.assert_succeeded().result.patch.changed_files == ["list"]


async def test_a_follow_up_after_a_person_pushed_and_after_main_moved(stack, repository):
    both = [bash(r"sed -i 's/^1\b/one/' list run.bat"), DONE]
    first = await stack.run(both, workspace=repository.workspace(), publish={"branch": "fix"})
    theirs = repository.commit("sed -i s/one/ONE/ list run.bat; echo a >hers", "fix")
    stale = await stack.run([DONE], continue_task_id=first.id)
    more = [bash("echo b >more"), DONE]
    second = await stack.run(more, continue_task_id=stale.id, workspace=on("fix"))
    main = repository.commit(r"sed -i 's/^9\b/nine/' list run.bat")
    third = await stack.run([DONE], continue_task_id=second.id, workspace=on("main"))

    assert (stale.result.error.reason, stale.result.steps) == ("BRANCH_MOVED", 0)
    result = second.assert_succeeded().result
    assert (result.patch.base_commit, result.patch.changed_files) == (theirs, ["more"])
    assert repository.parents(result.published.commit) == [theirs]
    assert third.assert_succeeded().result.patch.base_commit == main
    assert repository.parents("fix") == [result.published.commit, main]
    merged = repository.git("merge-tree", "--write-tree", result.published.commit, main)
    assert repository.git("rev-parse", "fix^{tree}") == merged
    assert third.result.patch.changed_files == ["hers", "list", "more", "run.bat"]


@slow
async def test_after_a_squash_merge_only_new_work_is_in_the_patch(stack, repository):
    first = await stack.run(FIX, workspace=repository.workspace(), publish={"branch": "fix"})
    main = repository.commit("git merge -q --squash origin/fix")
    second = await stack.run(
        [bash("echo b >more"), DONE],
        continue_task_id=first.id,
        workspace=on("main"),
        publish={"branch": "next"},
    )

    assert second.assert_succeeded().result.patch.changed_files == ["more"]
    assert repository.parents("next") == [main]


@slow
async def test_a_merge_never_undoes_a_persons_change_to_a_submodule(stack, repository):
    first = await stack.run(FIX, workspace=repository.workspace(), publish={"branch": "fix"})
    repository.commit(f"mkdir lib; git update-index --add --cacheinfo 160000,{'1' * 40},lib", "fix")
    second = await stack.run([DONE], continue_task_id=first.id, workspace=on("fix"))
    third = await stack.run([DONE], continue_task_id=second.id, workspace=on("main"))

    assert "moves a submodule" in third.result.error.message
    assert repository.git("ls-tree", "fix", "lib").startswith("160000")


@slow
async def test_a_backport_brings_only_the_agents_changes(stack, repository):
    release = repository.commit("echo 1 >version", "release")
    repository.commit("echo a >feature")
    first = await stack.run(FIX, workspace=repository.workspace(), publish={"branch": "fix"})
    second = await stack.run(
        [DONE], continue_task_id=first.id, workspace=on("release"), publish={"branch": "backport"}
    )

    assert second.assert_succeeded().result.patch.changed_files == ["list"]
    assert repository.parents("backport") == [release]


@slow
@pytest.mark.parametrize("is_cut_earlier", [True, False])
@pytest.mark.parametrize("ref", ["fix", "main"])
async def test_a_later_backport_brings_all_of_them_and_none_of_mains(
    stack, repository, ref, is_cut_earlier
):
    release = repository.commit("echo 1 >version", "release")
    if is_cut_earlier:
        repository.commit("echo a >feature")
    first = await stack.run(FIX, workspace=repository.workspace(), publish={"branch": "fix"})
    repository.commit("echo a >later")
    more = [bash("echo b >more"), DONE]
    second = await stack.run(more, continue_task_id=first.id, workspace=on(ref))
    third = await stack.run(
        [DONE], continue_task_id=second.id, workspace=on("release"), publish={"branch": "backport"}
    )

    assert third.assert_succeeded().result.patch.changed_files == ["list", "more"]
    assert repository.parents("backport") == [release]


@slow
async def test_files_as_the_new_workspace_get_the_work_that_was_pushed(stack, repository):
    first = await stack.run(FIX, workspace=repository.workspace(), publish={"branch": "fix"})
    second = await stack.run([DONE], continue_task_id=first.id, workspace=on("fix"))
    files = workspace({"list": LINES})
    third = await stack.run([DONE], continue_task_id=second.id, workspace=files, publish={})

    assert third.assert_succeeded().result.patch.changed_files == ["list"]


@slow
async def test_a_backport_from_a_main_that_took_the_branch_has_only_new_work(stack, repository):
    repository.commit("echo 1 >version", "release")
    first = await stack.run(FIX, workspace=repository.workspace(), publish={"branch": "fix"})
    repository.commit("git merge -q --ff-only origin/fix; echo a >feature")
    more = [bash("echo b >more"), DONE]
    second = await stack.run(more, continue_task_id=first.id, workspace=on("main"), publish={})
    third = await stack.run([DONE], continue_task_id=second.id, workspace=on("release"))

    assert third.assert_succeeded().result.patch.changed_files == ["more"]


@slow
async def test_going_back_to_the_branch_leaves_mains_changes_behind(stack, repository):
    first = await stack.run(FIX, workspace=repository.workspace(), publish={"branch": "fix"})
    theirs = repository.commit("sed -i s/one/ONE/ list", "fix")
    main = repository.commit("echo a >later")
    refused = await stack.run([DONE], continue_task_id=first.id, workspace=on("main"))
    more = [bash("echo b >more"), DONE]
    second = await stack.run(more, continue_task_id=refused.id, workspace=on("fix"))
    third = await stack.run([DONE], continue_task_id=second.id, workspace=on("main"))

    assert refused.result.error.reason == "BRANCH_MOVED"
    result = second.assert_succeeded().result
    assert (result.patch.base_commit, result.patch.changed_files) == (theirs, ["more"])
    assert third.assert_succeeded().result.patch.changed_files == ["list", "more"]
    assert repository.parents("fix") == [result.published.commit, main]
    assert repository.git("show", "fix:list").startswith("ONE")


@slow
async def test_an_lfs_file_that_one_side_changed_is_no_conflict(stack, repository):
    repository.commit_large_file("data", b"\0first")
    edit = [bash("printf '\\0second' >data"), DONE]
    first = await stack.run(edit, workspace=repository.workspace(), publish={"branch": "fix"})
    repository.commit_large_file("data", b"\0third", "fix")
    second = await stack.run([DONE], continue_task_id=first.id, workspace=on("fix"))
    third = await stack.run([DONE], continue_task_id=second.id, workspace=on("main"))

    assert second.assert_succeeded().result.patch.changed_files == []
    assert third.assert_succeeded().result.patch.changed_files == ["data"]


@slow
@pytest.mark.parametrize("keeps_sandbox", [True, False])
async def test_a_setups_expired_token_fails_before_the_model_is_paid(
    stack, repository, keeps_sandbox
):
    first = await stack.run(
        [DONE],
        setup=[f"curl -fsS --noproxy none -u me:$TOKEN {repository.url}/HEAD"],
        setup_secrets={"TOKEN": WRITER},
        setup_allowed_hosts=["127.0.0.1"],
        checks=["true"],
        no_setup_cache=True,
    )
    first.assert_succeeded()
    if not keeps_sandbox:  # the first continuation takes it
        await stack.run([DONE], continue_task_id=first.id)
    repository.writers = {"the-next-token"}
    expired = await stack.run([bash("true"), DONE], continue_task_id=first.id)
    fresh = {"TOKEN": "the-next-token"}
    second = await stack.run([DONE], continue_task_id=expired.id, setup_secrets=fresh)

    assert (expired.result.error.reason, expired.result.steps) == ("SETUP_FAILED", 0)
    assert "send a fresh one" in expired.result.error.message
    second.assert_succeeded()


@slow
async def test_a_new_base_that_fails_loses_nothing(stack, repository):
    first = await stack.run(FIX, workspace=repository.workspace())
    failed = await stack.run([DONE], continue_task_id=first.id, workspace=on("no-such-ref"))
    await stack.rpc("DeleteTask", task_id=first.id)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(repository.clone / "list", "project/list")
    uploaded = pb.Workspace(artifact_id=await stack.upload(archive.getvalue()))
    third = await stack.run([DONE], continue_task_id=failed.id, workspace=uploaded)

    assert failed.result.error.reason == "CLONE_FAILED"
    patch = third.assert_succeeded().result.patch
    assert (patch.changed_files, patch.base_commit) == (["list"], "")


@slow
async def test_the_credential_goes_to_no_other_url(stack, repository):
    first = await stack.run([DONE], workspace=repository.workspace())
    other = {"git": {"url": f"{repository.url}.git"}}
    second = await stack.run([DONE], continue_task_id=first.id, workspace=other)

    assert second.result.error.reason == "CLONE_FAILED"


@slow
async def test_the_baseline_is_that_of_the_new_base_and_attempts_start_from_the_merge(stack):
    first = await stack.run(FIX, workspace=workspace({"list": LINES}), checks=["test ! -e broken"])
    turns = iter([DONE, bash("rm broken")])
    second = await stack.run(
        [lambda _: next(turns), DONE],
        continue_task_id=first.id,
        workspace=workspace({"list": LINES, "broken": ""}),
        attempts=2,
        max_check_rounds=1,
    )

    assert first.result.checks[0].before.passed and not second.result.checks[0].before.passed
    assert second.assert_succeeded().result.patch.changed_files == ["broken", "list"]
    assert len(second.of("attempt_started")) == 1 and "replaced by a newer one" in second.told


@slow
async def test_the_agents_work_gets_no_secrets_when_it_comes_back_as_the_base(stack, repository):
    ask = f"curl -s --noproxy none -o /dev/null -w '%{{http_code}} ' {repository.url}/HEAD"
    setup = f'{ask}; {ask} -d a; echo "${{#TOKEN}}"'
    first = await stack.run(
        FIX,
        workspace=repository.workspace(),
        publish={"branch": "fix"},
        setup=[setup],
        setup_secrets={"TOKEN": "ten-chars!"},
        setup_allowed_hosts=["*"],
        no_setup_cache=True,
    )
    repository.commit("echo b >>run.bat")
    on_main = await stack.run([DONE], continue_task_id=first.id, workspace=on("main"))
    on_branch = await stack.run([DONE], continue_task_id=on_main.id, workspace=on("fix"))
    later = await stack.run([DONE], continue_task_id=on_branch.id, setup=[f"{setup};"])

    outputs = [task.of("setup")[0].output.strip() for task in (first, on_main, on_branch, later)]
    assert outputs == ["401 401 10", "401 401 10", "401 403 0", "401 403 0"]
    assert [task.of("rebased")[0].base_is_patched for task in (on_main, on_branch)] == [False, True]


async def test_a_ref_or_a_credential_needs_a_git_workspace_to_inherit(stack):
    first = await stack.run([DONE])

    for git in ({"ref": "main"}, {"credential": "some-token"}):
        error = await refusal(stack.run([DONE], continue_task_id=first.id, workspace={"git": git}))
        assert "git.url" in error.message
