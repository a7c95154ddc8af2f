"""Pushing a task's patch to a branch."""

import asyncio
import hashlib
import os
import uuid

import pytest
import trustme

from tests.integration.projects.forge import READER, WRITER, serving_git
from tests.support import command
from tests.support.registry import server_context
from tests.support.services import TOKEN, WAIT_SECONDS, clean_environment
from tests.support.stack import DONE, bash, docker, refusal, running_stack
from workcell.agent import v1 as pb

FIX = [bash("echo 42 >answer"), DONE]
CHECK = "grep -qx 42 answer"
SECRET = "s3cr3t-9f8e7d6c5b4a"
AUTHORITY = trustme.CA()
slow = pytest.mark.slow


@pytest.fixture
def forge(tmp_path):
    with serving_git(tmp_path) as make:
        yield make


def to(repository, branch="fix", **publish):
    return {"workspace": repository.workspace(), "publish": {"branch": branch, **publish}}


def assert_failed(task, reason, *words):
    assert task.result.error.reason == reason, task.result.error
    assert [word for word in words if word not in task.result.error.message] == []
    assert not task.result.HasField("published")


async def held(stack, repository, moment, turns=FIX):
    repository.hold = moment
    task = stack.start(turns, **to(repository))
    await task.until("push")
    assert await asyncio.to_thread(repository.arrived.wait, WAIT_SECONDS)
    return task


async def test_a_verified_patch_is_pushed_and_names_stay_text(stack, forge):
    repository = forge()
    branch, message = "fix/$(id);`x`'é\"", "--amend $(id) %s\r\n\r\n# Why\r\n"
    fields = to(repository, branch, message=message, author="Zoë $(id) <z@example.com>")
    spy = "git config core.hooksPath .; git commit -qam mine; env | grep -c GIT_CONFIG_VALUE"
    task = await stack.run([bash(f"echo 42 >answer; {spy}"), DONE], checks=[CHECK], **fields)

    result, commit = task.assert_succeeded().result, repository.git("rev-parse", branch)
    assert result.verified and result.published == pb.Published(branch=branch, commit=commit)
    assert [(push.commit, push.done) for push in task.of("push")] == [
        (commit, False),
        (commit, True),
    ]
    assert repository.parents(commit) == [repository.base] == [repository.git("rev-parse", "main")]
    assert repository.git("show", f"{commit}:answer") == "42"
    assert repository.git("log", "-1", "--format=%an <%ae>|%cn|%B", commit) == (
        "Zoë $(id) <z@example.com>|Zoë $(id)|--amend $(id) %s\n\n# Why\n"
    )


async def test_every_kind_of_change_is_committed_as_git_would(stack, forge):
    repository = forge(
        r"""printf '*.bat text eol=crlf\n*.md text=auto\n' >.gitattributes
        printf 'a\r\n' >run.bat; printf 'a\r\n' >dos; echo a >tool; echo a >gone; echo a >file
        mkdir folder; echo a >folder/x; echo a >x; printf '\0\1' >image; echo a >notes.md"""
    )
    change = r"""printf 'b\r\n' | tee -a run.bat dos notes.md; chmod +x tool; rm -r gone file folder
    mkdir file; echo b >file/y; ln -s . folder; head -c 2000000 /dev/zero | tr '\0' '\377' >>image
    echo b >"$(printf ':(top)-\377\n*')"; : >empty"""
    task = await stack.run([bash(change), DONE], **to(repository))

    theirs = repository.commit(change, "by-hand")
    commit = task.assert_succeeded().result.published.commit
    assert repository.git("diff", "--stat", theirs, commit) == ""
    assert repository.git("log", "-1", "--format=%s", commit) == task.goal


@slow
async def test_lfs_files_are_uploaded_and_committed_as_pointers(stack, forge):
    repository = forge("echo '*.bin filter=lfs -text' >.gitattributes")
    first = await stack.run([bash("echo big >./-a.bin; : >empty.bin"), DONE], **to(repository))
    more = [bash("echo bigger >>./-a.bin; chmod +x ./-a.bin"), DONE]
    await stack.run(more, continue_task_id=first.id, workspace={"git": {"ref": "fix"}})

    contents = {hashlib.sha256(data).hexdigest(): data for data in (b"big\n", b"big\nbigger\n")}
    assert (repository.large_files, repository.verified) == (contents, list(contents))
    assert repository.git("show", "fix:-a.bin") == (
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{list(contents)[1]}\nsize 11"
    )
    assert repository.git("ls-tree", "fix", "--", "-a.bin").startswith("100755")
    assert repository.git("cat-file", "-s", "fix:empty.bin") == "0"


async def test_a_credential_that_cant_push_fails_before_the_model_is_paid(stack, forge):
    repository = forge()
    task = await stack.run(
        FIX, workspace=repository.workspace(credential=READER), publish={"branch": "fix"}
    )

    assert_failed(task, "PUBLISH_DENIED", "fresh one", "workspace.git.credential")
    assert task.requests == []


@slow
async def test_a_follow_up_after_the_token_expired_fails_first_and_takes_a_fresh_one(stack, forge):
    repository = forge()
    first = await stack.run(FIX, **to(repository, message="First", author="Bot <b@example.com>"))
    repository.writers = {"the-next-token"}
    more = [bash("echo b >more"), DONE]
    expired = await stack.run(more, continue_task_id=first.id)
    moved = await stack.run(more, continue_task_id=first.id, workspace={"git": {"ref": "main"}})
    fresh = {"git": {"credential": "the-next-token"}}
    second = await stack.run(more, continue_task_id=expired.id, workspace=fresh)
    same = await stack.run([DONE], continue_task_id=second.id)
    private = await stack.run([bash("rm more"), DONE], continue_task_id=same.id, publish={})

    assert_failed(expired, "PUBLISH_DENIED", "expired", "fresh one")
    assert_failed(moved, "CLONE_FAILED", "expired", "fresh one")
    assert expired.result.steps == moved.result.steps == 0
    commit = second.assert_succeeded().result.published.commit
    assert repository.parents(commit) == [first.result.published.commit]
    assert repository.git("log", "-1", "--format=%an %s", "fix") == f"Bot {second.goal}"
    assert repository.git("diff", "--name-only", "main", "fix").split() == ["answer", "more"]
    assert same.result.published.commit == commit and repository.pushes == 2
    assert not private.assert_succeeded().result.HasField("published")


@pytest.mark.parametrize(
    ("branch", "reason", "word"),
    [
        ("main", "PUBLISH_REFUSED", "default branch"),
        ("work/ada", "BRANCH_MOVED", "never forced"),
        pytest.param("work", "PUBLISH_REFUSED", "folder", marks=slow),
    ],
)
async def test_a_branch_that_cant_be_pushed_to_fails_first(stack, forge, branch, reason, word):
    repository = forge()
    repository.commit("echo a >hers", "work/ada")
    task = await stack.run(FIX, **to(repository, branch))

    assert_failed(task, reason, word)
    assert (task.requests, repository.pushes) == ([], 0)


@slow
@pytest.mark.parametrize("options", ["", "--object-format=sha256"])
async def test_a_branch_that_the_base_has_passed_is_moved_forward(stack, forge, options):
    repository = forge(options=options)
    repository.sh("git push -q origin main:fix")
    base = repository.commit("echo a >later")
    task = await stack.run(FIX, **to(repository))

    task.assert_succeeded()
    assert repository.parents("fix") == [base]


@slow
async def test_a_persons_push_at_the_last_moment_is_never_overwritten(stack, forge):
    repository = forge()
    task = await held(stack, repository, "before")
    theirs = repository.commit("echo a >hers", "fix")
    repository.released.set()

    assert_failed(await task.finish(), "BRANCH_MOVED")
    assert repository.git("rev-parse", "fix") == theirs
    assert task.result.patch.changed_files == ["answer"]


@slow
async def test_neither_a_failed_nor_an_empty_patch_is_pushed(stack, forge):
    repository = forge("echo 41 >answer; echo '* text' >.gitattributes")
    wrong = [bash("echo 43 >answer"), DONE]
    failed = await stack.run(wrong, checks=[CHECK], max_check_rounds=1, **to(repository))
    empty = await stack.run([DONE], **to(repository))
    line_ends = await stack.run([bash(r"printf '41\r\n' >answer"), DONE], **to(repository))

    assert_failed(failed, "CHECKS_FAILED")
    for task in (empty, line_ends):
        assert not task.assert_succeeded().result.HasField("published")
    assert repository.branches() == ["main"]


GUARDED = f"""echo 'key = {SECRET}' >config
printf '%s\\n' 'vault/* filter=crypt' '*.bin filter=lfs' >.gitattributes
mkdir library; git update-index --add --cacheinfo 160000,{"1" * 40},library"""
WORKFLOW = "mkdir -p .github/workflows; echo 'on: push' >.github/workflows/ci.yml"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("cp config copy", ["secrets, in copy"]),
        (WORKFLOW, [".github/workflows/ci.yml", "editable_paths"]),
        pytest.param("(head -c 3000000 /dev/zero; cat config) >big", ["in big"], marks=slow),
        pytest.param("cp config a.bin", ["secrets, in a.bin"], marks=slow),
        pytest.param("echo a >library/x", ["submodule", "library/x"], marks=slow),
        pytest.param("touch .lfsconfig .gitmodules", [".gitmodules, .lfsconfig"], marks=slow),
        pytest.param("mkdir vault; echo a >vault/x", ["filter", "vault/x"], marks=slow),
    ],
)
async def test_what_must_not_be_pushed_is_refused(stack, forge, change, words):
    repository = forge(GUARDED)
    fields = to(repository) | {"secrets": [SECRET], "no_default_protected_paths": True}
    task = await stack.run([bash(change), DONE], **fields)

    assert_failed(task, "PUBLISH_REFUSED", *words)
    assert repository.pushes == 0 and task.result.patch.size_bytes


@slow
async def test_an_editable_workflow_and_a_secret_that_was_there_are_no_obstacle(stack, forge):
    repository = forge(GUARDED)
    fields = to(repository, message=f"Use {SECRET}") | {"editable_paths": [".github/"]}
    task = await stack.run([bash(f"{WORKFLOW}; echo b >>config"), DONE], secrets=[SECRET], **fields)

    task.assert_succeeded()
    assert repository.git("log", "-1", "--format=%s", "fix") == "Use [secret]"
    assert repository.git("ls-tree", "fix", "library").startswith("160000")


@slow
async def test_a_base_whose_message_is_kept_from_the_model_is_still_the_parent(stack, forge):
    repository = forge()
    repository.sh(
        f"git commit -q --allow-empty -m 'Revoke ghp_{'a1' * 18}'; git push -q origin main"
    )
    task = await stack.run([bash("git log; echo 42 >answer"), DONE], **to(repository))

    assert "Revoke" not in task.assert_succeeded().told
    assert repository.parents("fix") == [repository.git("rev-parse", "main")]


@slow
async def test_the_credential_follows_no_redirect_to_another_host(stack, forge):
    repository = forge()
    repository.redirects_pushes = True

    assert_failed(await stack.run(FIX, **to(repository)), "PUBLISH_FAILED", "present URL")
    assert repository.hosts == {"127.0.0.1"}


@slow
async def test_a_servers_refusal_is_quoted(stack, forge):
    repository = forge()
    hook = repository.bare / "hooks/pre-receive"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\necho Commits must be signed.; exit 1\n")
    hook.chmod(0o755)

    assert_failed(await stack.run(FIX, **to(repository)), "PUBLISH_REFUSED", "must be signed")
    assert repository.pushes == 1


@slow
async def test_a_push_whose_reply_is_lost_is_not_repeated(stack, forge):
    repository = forge()
    repository.drops_reply = True
    task = await stack.run(FIX, **to(repository))

    assert task.assert_succeeded().result.published.commit == repository.git("rev-parse", "fix")
    assert repository.pushes == 1


async def test_a_cancellation_that_crosses_the_push_still_reports_it(stack, forge):
    repository = forge()
    task = await held(stack, repository, "before")
    await stack.rpc("CancelTask", task_id=task.id)
    repository.released.set()

    assert (await task.finish()).result.status == pb.TASK_STATUS_CANCELLED
    assert task.result.published.commit == repository.git("rev-parse", "fix")
    assert repository.pushes == 1


@slow
async def test_a_message_that_crosses_the_push_leads_to_a_second_commit(stack, forge):
    repository = forge()
    task = await held(stack, repository, "after", [*FIX, bash("echo b >more"), DONE])
    await stack.rpc("SendMessage", task_id=task.id, text="And one more.")
    repository.released.set()

    commit = (await task.finish()).assert_succeeded().result.published.commit
    assert repository.parents(commit) == [task.of("push")[0].commit]
    assert repository.git("show", "fix:more") == "b"


@pytest.fixture(scope="module")
async def own(tmp_path_factory):
    AUTHORITY.cert_pem.write_to_path(pem := tmp_path_factory.mktemp("authority") / "ca.pem")
    variables = {"WORKCELL_EGRESS_PRIVATE_ADDRESSES": "127.0.0.1/32", "WORKCELL_SANDBOX_CA": pem}
    async with running_stack(tmp_path_factory.mktemp("publish"), variables) as stack:
        yield stack


@slow
async def test_a_push_over_https_is_on_the_verified_base_though_main_has_moved(own, tmp_path):
    with serving_git(tmp_path, server_context(AUTHORITY, "127.0.0.1", "localhost")) as make:
        repository = make()
        base = repository.commit_large_file("data", b"old\n")
        task = own.start(
            [bash("echo 42 >answer; echo new >>data"), DONE], checks=[CHECK], **to(repository)
        )
        await task.until("cloned")
        repository.commit("echo 40 >answer")
        result = (await task.finish()).assert_succeeded().result

    assert result.verified and repository.parents("fix") == [base]
    assert repository.git("show", "fix:answer") == "42"
    assert b"old\nnew\n" in repository.large_files.values()


async def crash_during_held_request(own, repository, task):
    await task.until("started")
    assert await asyncio.to_thread(repository.arrived.wait, WAIT_SECONDS)
    await asyncio.gather(own.agent.kill(), own.sandbox.kill())
    repository.released.set()
    await asyncio.gather(own.agent.start(), own.sandbox.start())
    task.reconnect()
    return (await task.finish()).assert_succeeded()


@slow
@pytest.mark.parametrize("moment", ["fetch", "lfs"])
async def test_a_clone_outlives_a_crash(own, forge, moment):
    repository = forge()
    repository.commit_large_file("data", b"large\n")
    repository.hold = moment
    look = [bash("cat data; git rev-list --count HEAD"), DONE]
    task = own.start(look, workspace=repository.workspace())
    await crash_during_held_request(own, repository, task)

    assert task.result.trace[0].output == "large\n2" and len(task.of("cloned")) == 1


@slow
@pytest.mark.parametrize("moment", ["list", "lfs"])
async def test_the_steps_before_a_push_outlive_a_crash(own, forge, moment):
    repository = forge("echo 'data filter=lfs' >.gitattributes")

    def answer(_):
        repository.hold = moment
        return DONE

    task = own.start([bash("echo large >data"), answer], **to(repository))
    await crash_during_held_request(own, repository, task)

    assert task.result.published.commit == repository.git("rev-parse", "fix")
    assert (repository.pushes, [*repository.large_files.values()]) == (1, [b"large\n"])


@slow
@pytest.mark.parametrize(
    ("moment", "loses_sandbox"), [("before", False), ("before", True), ("after", True)]
)
async def test_one_commit_is_pushed_whatever_crashes(own, forge, moment, loses_sandbox):
    repository, earlier = forge(), set(await own.sandboxes())
    task = await held(own, repository, moment)
    planned = task.of("push")[0].commit
    others = earlier | {task.of("sandbox_changed")[-1].sandbox_id}
    publishing = set(await own.sandboxes()) - others
    await asyncio.gather(own.agent.kill(), own.sandbox.kill())
    if loses_sandbox:
        for sandbox_id in publishing:
            found = await docker("ps", "--quiet", "--filter", f"name={sandbox_id}")
            assert await docker("rm", "--force", "--volumes", *found.split())
    if moment == "after":
        repository.commit("echo a >hers", "fix")
    await asyncio.gather(own.agent.start(), own.sandbox.start())
    task.reconnect()
    if not loses_sandbox:
        repository.released.set()
    await task.finish()
    repository.released.set()

    assert task.assert_succeeded().result.published.commit == planned
    assert [push.done for push in task.of("push")] == [False, True] and len(task.requests) == 2
    assert repository.git("rev-list", "--author=Workcell", "--all") == planned


@slow
async def test_a_crash_before_the_merge_into_a_new_base_loses_nothing(own, forge):
    repository = forge()
    first = await own.run(FIX, **to(repository))
    main = repository.commit("echo a >later")
    task = own.start([DONE], continue_task_id=first.id, workspace={"git": {"ref": "main"}})
    await task.until("cloned")
    await asyncio.gather(own.agent.kill(), own.sandbox.kill())
    await asyncio.gather(own.agent.start(), own.sandbox.start())
    task.reconnect()

    assert (await task.finish()).assert_succeeded().result.patch.changed_files == ["answer"]
    assert len(task.of("rebased")) == 1
    assert repository.parents("fix") == [first.result.published.commit, main]


@pytest.mark.parametrize(
    ("publish", "word"),
    [
        ({}, "publish.branch"),
        ({"branch": "+a:b"}, "publish.branch"),
        ({"branch": f"a-{WRITER}"}, "secrets"),
        ({"branch": "a", "author": "Ada"}, "publish.author"),
        ({"branch": "a", "author": "A\nparent 0 <a@b>"}, "publish.author"),
        ({"branch": "a", "message": "a\0"}, "NUL"),
    ],
)
async def test_a_bad_request_is_refused(stack, publish, word):
    source = {"git": {"url": "http://127.0.0.1/repository", "credential": WRITER}}

    assert word in (await refusal(stack.run(FIX, workspace=source, publish=publish))).message
    assert "workspace.git" in (await refusal(stack.run(FIX, publish=publish))).message


async def test_the_command_line_publishes(stack, forge, tmp_path):
    repository = forge()
    environment = clean_environment(WORKCELL_DATA_DIR=tmp_path, WORKCELL_TOKEN=TOKEN, T=WRITER)
    run = (command.WORKCELL, "run", stack.script(FIX), "--server", stack.agent.address)
    git = ("--git", repository.url, "--ref", "main", "--git-credential", "T")
    publish = ("--publish", "fix", "--message", "Answer", "--author", "Bot <b@example.com>")
    ended = await command.run(*run, *git, *publish, env=environment, cwd=os.sep)
    mistaken = await command.run(*run, *publish, env=environment)

    assert ended.code == 0, ended
    assert f"Pushed {repository.git('rev-parse', 'fix')} to fix" in ended.out
    assert repository.git("log", "-1", "--format=%an %s", "fix") == "Bot Answer"
    assert mistaken.code == 2 and "--publish needs --git" in mistaken.err


@slow
@pytest.mark.parametrize("protocol", ["http", "mcp", "a2a"])
async def test_every_front_end_passes_it_on(frontend, forge, protocol):
    from tests.integration.frontends import test_a2a, test_mcp

    repository, goal, branch = forge(), frontend.script(FIX), uuid.uuid4().hex
    options = {"workspace": {"git": {"url": repository.url, "credential": WRITER}}}
    options["publish"] = {"branch": branch}
    if protocol == "http":
        reply = await frontend.http.post("/run-task", json={"goal": goal, **options})
        published = reply.json()["published"]
    elif protocol == "mcp":
        async with test_mcp.over_http(frontend) as client:
            reply = await test_mcp.use(client, "run_task", goal=goal, options=options)
        published = reply["published"]
    else:
        client = await test_a2a.connect(frontend, streaming=False)
        (reply,) = await test_a2a.send(client, test_a2a.message(goal, options=options))
        published = dict(reply.task.metadata["published"])

    assert published == {"branch": branch, "commit": repository.git("rev-parse", branch)}
