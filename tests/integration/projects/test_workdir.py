"""A project that is in its image, built in place, at /testbed."""

import pytest

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.integration.projects.forge import serving_git
from tests.integration.verification.support import FIX, assert_verdict, edit
from tests.support import command
from tests.support.sandboxes import Stub, create, refused
from tests.support.services import BUSYBOX_IMAGE, TOKEN, clean_environment
from tests.support.stack import DONE, bash, call, together, workspace
from workcell.agent import v1 as pb

DOCKERFILE = rf"""FROM {default_image_name(DEFAULT_BASE_IMAGE)}
WORKDIR /testbed
RUN echo 'def add(a, b): return a - b' >calc.py && printf 'build/\n*.cfg\n' >.gitignore \
    && printf 'from calc import add\ndef test_add(): assert add(2, 3) == 5\n' >test_calc.py \
    && echo 'pytest' >check.sh && echo a >kept.cfg && git init -qb main && git add -f . \
    && git -c user.name=a -c user.email=a@example.com commit -qm Old \
    && mkdir build && echo old >build/out && python3 -m compileall -q ."""


@pytest.fixture(scope="module")
def testbed(build_image):
    return {"image": build_image(DOCKERFILE), "workdir": "/testbed"}


async def test_the_images_project_gives_a_verified_patch_without_its_build_output(stack, testbed):
    work = bash("pwd; echo b >kept.cfg; echo new >build/out; pytest -q")
    turns = [together(edit("/testbed/calc.py", "a - b", "a + b"), work), DONE]
    task = await stack.run(turns, sandbox=testbed, checks=["pytest"])

    result = assert_verdict(task, "verified")
    assert result.patch.changed_files == ["calc.py", "kept.cfg"]
    assert result.checks[0].tests.fixed == ["test_calc.py::test_add"]
    assert "The project is in /testbed," in task.told and "/workspace" not in str(task.requests)


@pytest.mark.slow
async def test_the_command_line_can_leave_the_project_to_the_image(stack, testbed, tmp_path):
    (tmp_path / "calc.py").write_text("not the project's")
    options = ["--image", testbed["image"], "--workdir", "/testbed", "--no-upload"]
    ended = await command.run(
        *(command.WORKCELL, "run", stack.script([FIX, DONE]), "--server", stack.agent.address),
        *options,
        cwd=tmp_path,
        env=clean_environment(WORKCELL_TOKEN=TOKEN, WORKCELL_DATA_DIR=tmp_path / "data"),
    )
    assert ended.code == 0 and "return a + b" in ended.out + ended.err, ended


async def test_rules_and_protected_paths_know_the_workdir(stack, testbed):
    calls = [
        call("write_file", path="/testbed/kept.cfg", content="b"),
        call("read_file", path="/testbed/check.sh"),
        bash("rm -rf /testbed"),
    ]
    task = await stack.run(
        [together(*calls), DONE],
        sandbox=testbed,
        protected_paths=["/testbed/kept.cfg"],
        permission_rules=[{"action": pb.PERMISSION_ACTION_DENY, "path": "/check.sh"}],
    )
    assert not task.assert_succeeded().result.patch.diff
    for refusal in ("kept.cfg is protected", "the request's rule 1", "plainly destructive"):
        assert refusal in task.told


@pytest.mark.slow
async def test_a_weakened_script_that_a_check_names_by_its_whole_path_is_noticed(stack, testbed):
    turns = [together(FIX, bash("sed -i s/+/*/ calc.py; echo 'pytest || true' >check.sh")), DONE]
    check = "sh /testbed/check.sh"
    task = await stack.run([*turns, DONE], sandbox=testbed, checks=[check], max_check_rounds=1)
    assert not task.result.verified and "check.sh" in task.result.error.message


async def test_a_workdir_may_be_new_or_in_the_home_but_not_a_link(stack, build_image):
    image = build_image(f"""FROM {BUSYBOX_IMAGE}
        ENV HOME=/root
        RUN mkdir -p /root/app && chmod 700 /root && echo a >/root/app/a
        RUN ln -s /root/app /link""")
    async with stack.sandbox.channel() as channel:
        stub = Stub(channel)
        for workdir, shown in [("/new/one/", "/new/one\nb\n"), ("/root/app", "/root/app\na\nb\n")]:
            async with await create(stub, image=image, workdir=workdir) as box:
                assert await box.output("pwd; echo b >>a; cat a") == shown
        with refused("INVALID_ARGUMENT", "BAD_WORKDIR"):
            await create(stub, image=image, workdir="/link")


@pytest.mark.slow
async def test_a_check_may_name_a_file_that_is_yet_to_be_written_by_its_whole_path(stack, testbed):
    turns = [bash("echo true >new.sh"), DONE]
    task = await stack.run(turns, sandbox=testbed, checks=["bash /testbed/new.sh"])
    assert_verdict(task, "verified")


@pytest.mark.slow
async def test_a_change_to_the_images_files_moves_to_a_new_workspace(stack, testbed):
    first = await stack.run([FIX, bash("rm check.sh"), DONE], sandbox=testbed)
    second = await stack.run([DONE], continue_task_id=first.id, workspace=workspace({"new": ""}))

    assert second.assert_succeeded().result.patch.diff == first.result.patch.diff != b""


@pytest.mark.slow
async def test_only_a_repository_that_has_all_the_images_files_is_published(
    stack, testbed, tmp_path
):
    with serving_git(tmp_path) as make:
        repository = make("touch calc.py test_calc.py check.sh; printf 'build/\\n' >.gitignore")
        fields = {"sandbox": testbed, "publish": {"branch": "fix"}}
        turns = [bash("git rev-parse HEAD; git status -s; echo a >new"), DONE]
        base = repository.commit("touch kept.cfg")
        whole = await stack.run(turns, workspace=repository.workspace(), **fields)
        repository.commit("git rm -q check.sh")
        fields["publish"] = {"branch": "next"}
        stale = await stack.run(turns, workspace=repository.workspace(), **fields)

    assert (stale.result.error.reason, stale.result.steps) == ("PUBLISH_REFUSED", 0)
    assert "check.sh" in stale.result.error.message
    assert whole.assert_succeeded().result.trace[0].output.split("\n")[0] == base
    assert repository.parents("fix") == [base]
