"""Images that know nothing of Workcell: their users, homes and volumes, and root."""

from datetime import timedelta

import pytest

from sandbox_service.drivers.docker.images import MAX_WORKDIR_IMAGES
from tests.support.images import BUILD_LABEL
from tests.support.sandboxes import MIB, create, has_stopped, private_service, refused
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE, TOKEN
from workcell import SandboxClient

ROOT = {"run_as_root": True, "writable_root": True}
WITH_DEV = f"""FROM {DEBIAN_IMAGE}
RUN useradd --create-home --uid 1500 --groups users dev && cd /home/dev \\
    && mkdir -p .local/lib/python3.11/site-packages && chown -R dev . \\
    && echo 'print("found")' >.local/lib/python3.11/site-packages/mine.py
USER dev"""
WITH_CONDA = f"""FROM {DEBIAN_IMAGE}
RUN cd /root && mkdir -p conda/bin .ssh && printf '#!/bin/sh\\necho conda' >conda/bin/python3 \\
    && chmod +x conda/bin/python3 && echo 'export PATH=/root/conda/bin:$PATH' >>.bashrc \\
    && echo key >.ssh/key && echo token >.netrc && chmod 700 . .ssh && chmod 600 .netrc"""


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    allowed = {"WORKCELL_ALLOW_ROOT": 1, "WORKCELL_ALLOW_WRITABLE_ROOT": 1}
    async with private_service(tmp_path_factory.mktemp("images"), **allowed) as both:
        yield both


@pytest.fixture(scope="module")
def stub(served):
    return served[1]


@pytest.fixture(scope="module")
def with_dev(build_image):
    return build_image(WITH_DEV)


@pytest.fixture(scope="module")
async def as_root(stub, with_dev):
    async with await create(stub, image=with_dev, **ROOT) as box:
        yield box


async def test_what_an_image_keeps_in_var_tmp_stays(stub, build_image):
    image = build_image(f"FROM {DEBIAN_IMAGE}\nRUN echo kept >/var/tmp/file")
    async with await create(stub, image=image) as box:
        assert await box.output("cat /var/tmp/file") == "kept\n"


async def test_commands_run_as_the_images_user_in_its_home(stub, with_dev):
    async with await create(stub, image=with_dev) as box:
        said = await box.output("touch ~/file file; echo ~; id -Gn; python3 -c 'import mine'")
        assert said == "/home/dev\ndev users\nfound\n"


async def test_a_login_shell_reads_roots_profile_but_none_of_its_private_files(stub, build_image):
    async with await create(stub, image=build_image(WITH_CONDA)) as box:
        assert await box.output("touch ~/file; python3", login_shell=True) == "conda\n"
        assert (await box.run("cat {~,/root}/{.netrc,.ssh/key}")).stdout == b""


@pytest.fixture(scope="module")
def with_secrets(build_image):
    return build_image(f"""FROM {BUSYBOX_IMAGE}
        ENV HOME=/root
        RUN mkdir -p /root/.m2 /root/.aws /srv/closed /app && chmod 700 /root /srv/closed \\
            && for f in root/.npmrc root/.m2/settings.xml root/.aws/config root/key srv/key \\
                srv/closed/key; do echo secret >/$f; done \\
            && for f in root/.m2/notes srv/notes app/own; do echo open >/$f; done \\
            && chmod 600 /root/key /srv/key /app/own && chown 1000 /root/.npmrc
        WORKDIR /app""")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workdir", "readable"),
    [("", 3), ("/root", 3), ("/srv", 3), ("/app", 4), ("/root/.aws", 0), ("/srv/closed", 0)],
)
async def test_no_workdir_opens_what_the_image_keeps_private(stub, with_secrets, workdir, readable):
    """Only the mode of /root guards its credentials. WORKDIR says which folder is the project."""
    if not readable:
        with refused("INVALID_ARGUMENT", "BAD_WORKDIR"):
            await create(stub, image=with_secrets, workdir=workdir)
        return
    async with await create(stub, image=with_secrets, workdir=workdir) as box:
        ran = await box.run("find ~ /root /srv /app -type f -exec cat {} +")
        assert ran.stdout == b"open\n" * readable


@pytest.mark.slow
async def test_workdirs_leave_a_bounded_number_of_images(stub, build_image, engine):
    image = build_image(f"FROM {BUSYBOX_IMAGE}")
    label = f"{BUILD_LABEL}={engine.images.get(image).labels[BUILD_LABEL]}"
    async with await create(stub, image=image, workdir="/in-use") as box:
        for number in range(MAX_WORKDIR_IMAGES + 1):
            await (await create(stub, image=image, workdir=f"/w{number}")).delete()
        derived = engine.api.images("workcell/derived", filters={"label": label})
        assert 0 < len(derived) <= MAX_WORKDIR_IMAGES + 1
        assert await box.output("pwd") == "/in-use\n"
    async with await create(stub, image=image, workdir="/w0") as box:
        assert await box.output("pwd") == "/w0\n"


@pytest.mark.slow
async def test_a_large_home_is_linked_and_takes_none_of_the_disk_limit(stub, build_image):
    image = build_image(f"""FROM {BUSYBOX_IMAGE}
        ENV HOME=/root
        RUN mkdir -p /root/models /root/.cache && cd /root && echo small >notes \\
            && truncate -s 130M models/a .cache/b""")
    async with await create(stub, image=image, limits={"disk_bytes": 8 * MIB}) as box:
        said = await box.output("cd; mkdir .cache; echo more >>notes; cat notes; wc -c <models/a")
        assert said == f"small\nmore\n{130 * MIB}\n"


async def test_an_images_volumes_keep_their_files_and_can_be_written(stub, build_image):
    image = build_image(f"""FROM {BUSYBOX_IMAGE}
        RUN mkdir -p /workspace /data/in && echo a >/workspace/a && echo b >/data/in/b
        VOLUME /workspace /data /absent""")
    async with await create(stub, image=image) as box:
        said = await box.output("echo c | tee -a a /data/in/b >/absent/c; cat a /data/in/b")
        assert said == "a\nc\nb\nc\n"


async def test_root_can_change_owners_and_users(as_root):
    script = "echo ~; touch f; chown dev f; chmod 600 f; cat f; su dev -c 'whoami; echo a >f'"
    assert await as_root.output(script) == "/root\ndev\n"


async def test_a_file_that_root_replaces_keeps_its_owner(served, tmp_path):
    (tmp_path / "unpacked").write_text("new")
    async with (
        SandboxClient(served[0].address, token=TOKEN) as client,
        client.sandbox(**ROOT) as box,
    ):
        await box.write_file("patched", "old")
        base = (await box.snapshot()).snapshot_id
        await box.write_file("patched", "new")
        patch = await box.diff(base)
        await box.run("printf old | tee edited patched unpacked written; chown 7:8 *")

        await box.apply_patch(base, patch)
        await box.edit_file("edited", {"old_string": "old", "new_string": "new"})
        await box.upload(tmp_path)
        await box.write_file("written", "new")

        seen = await box.run("cat *; stat -c %u:%g *")
        assert seen.stdout == b"new" * 4 + b"7:8\n" * 4


@pytest.mark.parametrize(
    ("user", "shown"),
    [("dev", "1500 1500 100 /home/dev"), ("dev:users", "1500 100 /home/dev"), ("7:8", "7 8")],
)
async def test_a_command_runs_as_the_user_that_it_names(as_root, user, shown):
    said = await as_root.output("echo $(id -u; id -G) ~ >/dev/stdout", user=user)
    assert said.startswith(shown)
    status = await as_root.output("grep -E 'Cap(Eff|Prm)' /proc/self/status", user=user)
    assert status.split()[1::2] == ["0" * 16] * 2
    assert await as_root.output("id -u") == "0\n"


async def test_another_user_can_have_a_terminal_and_be_read_only(as_root):
    said = await as_root.output("echo hi >$(tty)", user="dev", terminal={})
    assert said == "hi\r\n"
    assert (await as_root.run("touch ~/file", user="dev", read_only=True)).code == 1


@pytest.mark.parametrize(
    ("script", "user"), [("setsid sleep 301 & wait", "dev"), ("su dev -c 'sleep 301; :'", "")]
)
async def test_a_timeout_kills_other_users_processes(as_root, script, user):
    script = f"trap '' TERM; {script}"
    ran = await as_root.run(script, user=user, timeout=timedelta(seconds=0.5))
    assert ran.reason == "TIMEOUT" and await has_stopped(as_root, "sleep 301")


async def test_the_guest_is_out_of_roots_reach(as_root):
    await as_root.output("true", user="dev")
    for script in (
        "head -c1 /proc/1/environ",
        "echo >/proc/1/fd/1",
        "prlimit --pid 1 --nofile=0",
        "touch /.workcell/toolbox/x",
    ):
        assert (await as_root.run(script)).code != 0, script
    assert await as_root.output("kill -STOP 1; kill -KILL 1; echo alive") == "alive\n"


async def test_a_user_must_exist_and_needs_root(stub, as_root):
    with refused("INVALID_ARGUMENT", "BAD_USER") as error:
        await as_root.run("true", user="stranger")
    assert "'stranger'" in error.message
    async with await create(stub) as box:
        with refused("INVALID_ARGUMENT", "BAD_USER"):
            await box.run("true", user="root")
