"""What a command finds in a sandbox with the default spec."""

import pytest

from tests.support.platforms import IS_GVISOR, PLATFORM
from tests.support.sandboxes import create, refused
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE, TOKEN

pytestmark = pytest.mark.contract


async def test_a_command_has_no_privileges(box):
    lines = (await box.output("cat /proc/self/status")).splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    assert status["Uid"] == status["Gid"] == ["1000"] * 4
    assert {int(status[name][0], 16) for name in ("CapEff", "CapPrm", "CapBnd")} == {0}
    assert status["Seccomp"] == ["2"]
    assert IS_GVISOR or status["NoNewPrivs"] == ["1"]  # gVisor ignores set-uid bits altogether.
    assert await box.output("whoami") == "sandbox\n"


async def test_only_the_workspace_home_and_tmp_are_writable(box):
    for folder in (".", "~", "/tmp", "/var/tmp"):
        script = f"cd {folder}; printf '#!/bin/sh\\necho ran' >s; chmod +x s; ./s; rm s"
        assert await box.output(script) == "ran\n"
    for folder in ("/", "/etc", "/.workcell/toolbox"):
        assert (await box.run(f"touch {folder}/x")).code == 1
    mounts = [line.split() for line in (await box.output("cat /proc/mounts")).splitlines()]
    modes = {fields[1]: fields[3].split(",")[0] for fields in mounts}
    assert modes["/"] == modes["/.workcell/toolbox"] == "ro"


@pytest.mark.skipif(PLATFORM.filters_network, reason="tests/kubernetes/driver tests the filter.")
async def test_there_is_no_network(box):
    assert await box.output("tail -n +2 /proc/net/route") == ""
    if IS_GVISOR:  # It has no /sys/class/net.
        assert await box.output("grep -o '[a-z0-9]*:' /proc/net/dev") == "lo:\n"
    else:
        interfaces_up = await box.output("grep -l '[13579bdf]$' /sys/class/net/*/flags")
        assert interfaces_up == "/sys/class/net/lo/flags\n"
    assert "proxy" not in (await box.output("env")).lower()


async def test_the_sandboxs_own_names_resolve(stub):
    script = "from socket import *; print(*map(gethostbyname, ['localhost', gethostname()]))"
    async with await create(stub, image=DEBIAN_IMAGE) as box:
        assert await box.output("", argv=["python3", "-c", script]) == "127.0.0.1 127.0.0.1\n"


async def test_nothing_of_the_service_is_inside(box):
    environment = await box.output("env")
    assert not any(text in environment for text in (TOKEN, "WORKCELL", "DOCKER"))
    assert "docker.sock" not in await box.output("cat /proc/mounts")
    assert await box.output("ls /proc/$$/fd; true") == "0\n1\n2\n"


async def test_the_guest_is_out_of_reach(box):
    hidden = [] if IS_GVISOR else ["ls /proc/1/fd", "head -c1 /proc/1/environ"]
    for script in (*hidden, "exec </proc/1/mem", "renice -n 19 -p 1"):
        assert (await box.run(script)).code != 0, script
    # Scripts that were written for containers log like this.
    await box.run("for p in /proc/[0-9]*; do echo a line of a log >$p/fd/1; done")
    assert await box.output("echo ok") == "ok\n"


async def test_the_guests_limits_cannot_be_lowered(stub):
    async with await create(stub, image=DEBIAN_IMAGE) as box:
        for script in ("prlimit --pid 1 --nofile=0", "chrt --idle -p 0 1", "taskset -p 1 1"):
            assert b"not permitted" in (await box.run(script)).stderr, script


async def test_an_images_own_settings_do_not_reach_the_guest(stub, build_image):
    built = build_image(f"""
        FROM {BUSYBOX_IMAGE}
        RUN mkdir /workspace /data && echo old >/workspace/file && chmod 777 /data
        VOLUME /data
        USER 7
        ENV LD_PRELOAD=/missing.so PYTHONHOME=/missing
        HEALTHCHECK --interval=1s CMD touch /tmp/checked
        ENTRYPOINT ["false"]""")
    async with await create(stub, image=built, limits={"disk_bytes": 8 << 20}) as box:
        said = await box.output("echo new >>file; cat file; id -u; echo $LD_PRELOAD")
        assert said == "old\nnew\n1000\n/missing.so\n"
        fill = "for n in 1 2 3; do head -c 4000000 /dev/zero >/data/$n; done; sleep 60"
        assert (await box.run(fill)).reason == "DISK_LIMIT"


async def test_an_image_with_no_shell_is_refused_at_creation(stub, build_image):
    with refused("INVALID_ARGUMENT", "IMAGE_UNUSABLE") as error:
        await create(stub, image=build_image(f"FROM {BUSYBOX_IMAGE}\nRUN rm /bin/sh"))
    assert "`sh`" in error.message


@pytest.mark.parametrize("field", ["run_as_root", "writable_root"])
async def test_root_needs_the_operators_permission(stub, field):
    with refused("PERMISSION_DENIED") as error:
        await create(stub, **{field: True})
    assert "WORKCELL_ALLOW_" in error.message
