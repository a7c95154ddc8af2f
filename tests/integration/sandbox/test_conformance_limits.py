"""Limits end in their typed reason, and the sandbox runs the next command. Only gRPC is spoken."""

import asyncio
from datetime import timedelta

import pytest

from tests.support.platforms import IS_GVISOR
from tests.support.sandboxes import CLEAN_UP, MIB, create, is_alone, is_running, refused
from tests.support.services import DEBIAN_IMAGE, eventually
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.contract
LIMITS = {"memory_bytes": 64 * MIB, "disk_bytes": 64 * MIB, "processes": 64}


@pytest.fixture(scope="module")
async def shared_small(stub, image):
    async with await create(stub, image=image, limits=LIMITS) as box:
        yield box


@pytest.fixture
async def small(shared_small, box):
    """Afterwards it must work as before, and so must another sandbox's process."""
    await box.run("sleep 300 &")
    yield shared_small
    await shared_small.run(CLEAN_UP)
    assert await shared_small.output("echo ok >file; cat file") == "ok\n"
    await eventually(lambda: is_running(box, "sleep 300"))


async def test_out_of_memory_is_told_from_other_137s(small):
    assert (await small.run("dd if=/dev/zero of=/dev/null bs=256M")).reason == "OUT_OF_MEMORY"
    for script, reason in (("exit 137", "EXITED"), ("kill -9 $$", "KILLED")):
        ran = await small.run(script)
        assert (ran.code, ran.reason) == (137, reason)


async def test_many_small_hogs_do_not_cost_the_guest_its_life(small):
    hog = "dd if=/dev/zero of=/dev/null bs=4M"
    script = f"for i in $(seq 25); do ({hog}; kill $$) & done; wait"
    ran = await small.run(script, kill_descendants=True)
    assert ran.reason == "OUT_OF_MEMORY"


async def test_shared_memory_is_capped_below_the_memory_limit(small):
    ran = await small.run(
        "head -c 100000000 /dev/zero >/dev/shm/x; wc -c </dev/shm/x; rm /dev/shm/x"
    )
    assert int(ran.stdout) == 8 * MIB


async def test_a_fork_bomb_is_put_down(small):
    await small.run("sleep 301 &")
    ran = await small.run("bomb() { bomb | bomb & }; bomb; while :; do sleep 0.1; done")
    assert ran.reason == "PROCESS_LIMIT"
    await eventually(lambda: is_running(small, "sleep 301"))


async def test_a_process_hog_whose_shell_has_gone_is_put_down(small):
    await small.run("(while :; do sleep 302 & done) >/dev/null 2>&1 &")
    await eventually(lambda: is_alone(small))


@pytest.mark.parametrize(
    "script",
    [
        "head -c 134217728 /dev/zero >big",
        "head -c 134217728 /dev/zero >/tmp/big",
        "for i in $(seq 2000); do head -c 4000000 /dev/zero >~/$i; done; sleep 60",
        "head -c 62000000 /dev/zero >most; i=0; while :; do i=$((i+1)); : >$i; done",
        "for n in 3 4 5; do eval exec $n\\>f; rm f; head -c 40000000 /dev/zero >&$n; done;sleep 60",
        "for d in a b; do mkdir $d; exec 3>$d/f; chmod 0 $d; head -c 40000000 /dev/zero >&3; done;"
        "exec 3>&-; sleep 60",
    ],
    ids=["big", "big-in-tmp", "many", "empty", "deleted-but-open", "closed-folders"],
)
async def test_a_full_disk_is_named(small, script):
    ran = await small.run(script)
    assert ran.reason == "DISK_LIMIT"
    assert ran.exit.duration.seconds < 60


async def test_fallocate_takes_no_more_than_the_limit(small):
    ran = await small.run("fallocate -l 268435456 big")
    assert ran.code != 0
    assert int((await small.output("du -k big")).split()[0]) <= 65 * 1024


async def test_writes_fail_while_the_disk_is_full(small):
    await small.run("head -c 134217728 /dev/zero >big")
    assert (await small.run("echo more >other")).reason == "DISK_LIMIT"
    assert await small.output("wc -c <other") == "0\n"
    with refused("RESOURCE_EXHAUSTED", "DISK_LIMIT"):
        await small.stub.WriteFile([pb.WriteFileRequest(sandbox_id=small.id, path="x", data=b"x")])


async def test_a_background_writer_that_lifts_its_size_limit_is_killed(small):
    write = "ulimit -S -f unlimited; head -c 4000000 /dev/zero >$i; sleep 0.005"
    await small.run(f"for i in $(seq 2000); do {write}; done", exec_id="writer", background=True)
    assert (await small.run(exec_id="writer")).reason == "DISK_LIMIT"
    assert int(await small.output("ls | wc -l")) < 2000


async def test_cpu_time_is_limited_and_reported(box):
    spin = "sh -c 'while :; do :; done' & wait"
    ran = await box.run(spin, cpu_limit=timedelta(seconds=0.2))
    assert ran.reason == "CPU_LIMIT"
    assert ran.exit.cpu_time.ToMilliseconds() >= 200
    limit = 2000 if IS_GVISOR else 200  # gVisor also counts the wait for a busy host's cores.
    # Under emulation, merely starting a shell and `sleep` can take more than that.
    limit += 3 * (await box.run("sleep 0")).exit.cpu_time.ToMilliseconds()
    idle = await box.run(f"sleep {(limit + 100) / 1000}", cpu_limit=timedelta(milliseconds=limit))
    assert idle.reason == "EXITED"
    assert idle.exit.cpu_time.ToMilliseconds() < limit < idle.exit.duration.ToMilliseconds()


async def test_peak_memory_is_the_commands_own(box):
    large = await box.run("dd if=/dev/zero of=/dev/null bs=100M count=1; true")
    assert 100 * MIB < large.exit.peak_memory_bytes < 120 * MIB
    assert (await box.run("true")).exit.peak_memory_bytes < 30 * MIB


async def test_an_operation_that_runs_out_of_memory_spares_the_sandbox(stub):
    async with await create(stub, image=DEBIAN_IMAGE, limits={"memory_bytes": 32 * MIB}) as box:
        await box.output("yes | head -c 16000000 >lines; echo old >>lines")
        edit = {"old_string": "old", "new_string": "new"}
        with refused("RESOURCE_EXHAUSTED"):
            await stub.EditFile(pb.EditFileRequest(sandbox_id=box.id, path="lines", edits=[edit]))
        listings = [stub.ListDirectory(pb.ListDirectoryRequest(sandbox_id=box.id)) for _ in "abc"]
        assert all(listing.entries for listing in await asyncio.gather(*listings))
