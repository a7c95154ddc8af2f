"""What only gVisor can get wrong. The runtimes are those of scripts/with-gvisor."""

import asyncio
from functools import partial
from pathlib import Path

import pytest

from sandbox_service.drivers.kubernetes import cut_network
from tests.integration.checkpoints.support import (
    ROOT_ALLOWED,
    checkpoint,
    fork,
    is_paused,
    lasting_service,
    resume,
    start_again,
)
from tests.support.platforms import PLATFORM
from tests.support.sandboxes import MIB, collect, create, has_stopped, private_service, refused
from tests.support.services import DEBIAN_IMAGE, eventually
from workcell.sandbox import v1 as pb

pytestmark = [pytest.mark.slow, pytest.mark.gvisor]

HOG = "dd if=/dev/zero of=/dev/null bs=900M count=1"
ON_GVISOR = "dmesg 2>&- | grep -q 'Starting gVisor'"


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    async with private_service(tmp_path_factory.mktemp("gvisor"), **ROOT_ALLOWED) as started:
        yield started
    assert '"level": "error"' not in started[0].log()


def lower_host_limit(engine, name):
    """To below the guest's own, as if the guest had been too slow. runsc has no `update`."""
    pid = engine.api.inspect_container(name)["State"]["Pid"]
    groups = dict(line.split(":")[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().split())
    if "memory" in groups:
        folder = f"memory{groups['memory']}"
        files = ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"]
    else:
        folder, files = f".{groups['']}", ["memory.max"]
    for file in files:
        Path("/sys/fs/cgroup", folder, file).write_text(str(200 * MIB))


@pytest.mark.parametrize("root", [False, True])
async def test_a_sandbox_that_dies_of_its_memory_limit_comes_back(served, engine, root):
    service, stub = served
    async with await create(stub, env={"A": "b"}, run_as_root=root, writable_root=root) as box:
        kept = "file /tmp/file" + " /opt/file" * root
        await box.output(f"echo kept | tee {kept}", exec_id="earlier", epoch=2)
        await box.run("sleep 300", exec_id="server", background=True)
        lower_host_limit(engine, f"workcell-{box.id}")

        ran = await box.run(script := f"echo once >>runs; {HOG}", exec_id="hog")

        assert (ran.code, ran.reason) == (137, "OUT_OF_MEMORY")
        assert await box.output(f"cat {kept}; echo $A") == "kept\n" * (2 + root) + "b\n"
        assert f'"sandbox_id": "{box.id}", "event": "sandbox_restarted"' in service.log()
        assert (await box.run(script, exec_id="hog")).reason == "OUT_OF_MEMORY"
        assert (await box.run(exec_id="server")).reason == "OUT_OF_MEMORY"
        assert (await box.run(exec_id="earlier")).reason == "EXITED"
        assert await box.output("cat runs") == "once\n" and await has_stopped(box, "sleep")
        with refused("FAILED_PRECONDITION", "STALE_EPOCH"):
            await box.run("true", epoch=1)


async def test_every_death_is_noticed_though_the_engine_may_leave_the_relay_open(served, engine):
    async def die():
        async with await create(served[1]) as box:
            lower_host_limit(engine, f"workcell-{box.id}")
            return (await box.run(HOG)).reason

    for _ in range(3):
        assert await asyncio.gather(die(), die(), die()) == ["OUT_OF_MEMORY"] * 3


async def test_a_throwaway_sandbox_that_dies_says_why(served, engine):
    service, stub = served
    await eventually(lambda: not PLATFORM.containers(service.data_dir))
    call = stub.Exec(pb.ExecRequest(command=f"echo; until [ -e go ]; do sleep 0.1; done; {HOG}"))
    await call.read()
    [name] = PLATFORM.containers(service.data_dir)
    lower_host_limit(engine, name[1:])
    await asyncio.to_thread(engine.containers.get(name[1:]).exec_run, "touch /workspace/go")
    assert (await call.read()).exit.reason == pb.EXIT_REASON_OUT_OF_MEMORY


async def test_a_mapped_file_neither_counts_as_memory_nor_hides_a_hog(served):
    """gVisor counts all of a mapping as in use once a page of it has been read."""
    mapped = 'import mmap, os, time; m = mmap.mmap(os.open("f", 0), 0, prot=1); m[0]'
    service, stub = served
    async with await create(stub, limits={"memory_bytes": 64 * MIB}) as box:
        await box.output("truncate -s 2G f")
        assert (await box.run(f"python3 -c '{mapped}; time.sleep(1)'")).reason == "EXITED"
        ran = await box.run(f"python3 -c '{mapped}; hog = m[:1] * {128 * MIB}; time.sleep(20)'")
        assert ran.reason == "OUT_OF_MEMORY"
        assert f'"sandbox_id": "{box.id}", "event": "sandbox_restarted"' not in service.log()


async def test_the_process_limit_holds_for_all_users_together(served):
    """gVisor's own backstop counts each user's processes apart."""
    many = "for n in $(seq 30); do sleep 300 & done; wait"
    script = f"for u in $(seq 20); do setpriv --reuid $u sh -c '{many}' & done; sleep 300"
    async with await create(served[1], run_as_root=True, limits={"processes": 64}) as box:
        await box.run("sleep 301 &")
        assert (await box.run(script)).reason == "PROCESS_LIMIT"
        assert not await has_stopped(box, "sleep 301")


@pytest.mark.parametrize("hog", ["while :; do sleep 300 & done", "perl -e 'fork while 1'"])
async def test_a_stopped_process_stays_so_when_another_command_is_killed(served, hog):
    async with await create(served[1], limits={"processes": 64}) as box:
        pid = int(await box.output("sleep 301 & echo $!"))
        await box.output(f"kill -STOP {pid}; until grep -q stopped /proc/{pid}/status; do :; done")
        assert (await box.run(hog)).reason == "PROCESS_LIMIT"
        assert "stopped" in await box.output(f"grep State /proc/{pid}/status")


async def test_a_busy_fork_bomb_with_no_common_group_is_put_down(served):
    async with await create(served[1], limits={"processes": 64}) as box:
        await box.run("sleep 301 &")
        assert (await box.run("perl -e 'fork or setpgrp while 1'")).reason == "PROCESS_LIMIT"
        assert "sleeping" in await box.output("grep State /proc/$(pidof sleep)/status")


async def test_a_fork_sees_its_own_change_to_a_file_that_it_had_mapped(served):
    """gVisor keeps the host's file open, and the host's overlay copies it at the first change."""
    show = "python3 -c 'import mmap, os; print(mmap.mmap(os.open(\"f\", 0), 0, prot=1)[:])'"
    async with await create(served[1]) as origin:
        await origin.output("printf old >f")
        made = await checkpoint(origin)
    async with await fork(served[1], made) as box:
        said = await box.output(f"exec 3<f; {show}; printf new 1<>f; {show}; cat f")
        assert said == "b'old'\nb'new'\nnew"


async def test_a_runtime_that_only_has_gvisors_name_runs_no_command(tmp_path):
    async with private_service(tmp_path, WORKCELL_RUNTIME="runsc-in-name-only") as (_, stub):
        for start in (create(stub), collect(stub.Exec(pb.ExecRequest(command="true")))):
            with refused("FAILED_PRECONDITION", "RUNTIME_NOT_IN_USE") as error:
                await start
            assert "not gVisor" in error.message
        await eventually(lambda: not PLATFORM.containers(tmp_path))


async def test_a_root_whose_changes_gvisor_would_lose_is_refused(tmp_path):
    variables = ROOT_ALLOWED | {"WORKCELL_RUNTIME": "runsc-with-overlay"}
    async with private_service(tmp_path, **variables) as (_, stub):
        await (await create(stub)).output(ON_GVISOR)
        with refused("FAILED_PRECONDITION", "SANDBOX_REFUSED") as error:
            await create(stub, writable_root=True)
        assert "--overlay2=none" in error.message


async def test_a_sandbox_from_before_the_setting_goes_on_only_on_gvisor(tmp_path):
    async with lasting_service(tmp_path, WORKCELL_RUNTIME="", **ROOT_ALLOWED) as (service, stub):
        plain, rooted = await create(stub), await create(stub, writable_root=True)
        await plain.output(f"echo kept >file; ! {ON_GVISOR}")
        await service.stop()
        service.environment["WORKCELL_RUNTIME"] = "runsc"
        await start_again(service, stub)

        for box in (plain, rooted):
            await eventually(partial(is_paused, box))
        await resume(plain)
        assert await plain.output(f"{ON_GVISOR} && cat file") == "kept\n"
        # Its root is part of its container, whose runtime can't change.
        with refused("FAILED_PRECONDITION", "RUNTIME_NOT_IN_USE"):
            await resume(rooted)
        assert await is_paused(rooted)


async def test_a_stopped_process_does_not_hang_up_its_command(served):
    async with await create(served[1]) as box:
        stop = "sleep 300 & kill -STOP $!; until grep -q stopped /proc/$!/status; do :; done"
        assert await box.output(f"{stop}; /bin/true; kill -9 $!; echo alive") == "alive\n"


async def test_a_checkpoint_does_not_hang_up_a_daemon(served):
    """Its child reaps all the time, which gVisor answers with SIGHUP if its parent is stopped."""
    busy = "(while :; do /bin/true; : >beat; done) & wait"
    async with await create(served[1]) as box:
        await box.output(f"setsid -f bash -c '{busy}' &>/dev/null; until [ -e beat ]; do :; done")
        for _ in range(3):
            await checkpoint(box)
        await box.output("rm beat; timeout 20 sh -c 'until [ -e beat ]; do sleep 0.1; done'")


async def test_a_read_is_tracked_however_it_was_made(served):
    """gVisor keeps access times itself, and forgets a file after a thousand others."""
    _, stub = served
    ways = {
        "mapped": "mmap.mmap(file, 0, prot=1)[:]",
        "sent": "os.sendfile(1, file, 0, 1)",
        "spliced": "os.splice(file, 1, 1)",
    }
    async with await create(stub) as box:
        await box.output(f"cp /bin/true run; echo text | tee {' '.join(ways)} unused")
        await stub.TrackFiles(pb.TrackFilesRequest(sandbox_id=box.id))
        reads = "; ".join(f'file = os.open("{name}", 0); {way}' for name, way in ways.items())
        await box.output(f"./run; python3 -c 'import mmap, os; {reads}'; du -s /usr/share")
        use = await stub.ListFileUse(pb.ListFileUseRequest(sandbox_id=box.id))
    assert use.reads_complete and {*map(bytes.decode, use.read_paths)} == {"run", *ways}


def test_a_pods_network_can_be_cut(engine):
    """No interface goes down here. This runtime has none, so a TAP device stands in for a pod's."""
    program = f"""
import fcntl, os, socket, struct
TUNSETIFF, IFF_TAP = 0x400454CA, 2
fcntl.ioctl(os.open("/dev/net/tun", os.O_RDWR), TUNSETIFF, struct.pack("16sH22x", b"eth0", IFF_TAP))
print(*sorted(name for _, name in socket.if_nameindex()))
exec({Path(cut_network.__file__).read_text()!r})
print(*sorted(name for _, name in socket.if_nameindex()))"""
    options = {"runtime": "runsc", "network_mode": "none", "cap_add": ["NET_ADMIN"], "remove": True}
    said = engine.containers.run(DEBIAN_IMAGE, ["python3", "-c", program], **options)
    assert said == b"eth0 lo\nlo\n"
