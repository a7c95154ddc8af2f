"""What a checkpoint holds, and what a fork can do with it, for both ways of keeping one."""

import asyncio

import pytest

from tests.integration.checkpoints.support import (
    DESCRIBE,
    FILL,
    checkpoint,
    delete_checkpoint,
    fork,
    is_paused,
    pause,
    resume,
)
from tests.support.platforms import IS_GVISOR, PLATFORM, needs
from tests.support.sandboxes import MIB, create, refused
from tests.support.services import BUSYBOX_IMAGE, eventually
from tests.support.workspace import Workspace
from workcell.sandbox import v1 as pb

pytestmark = [pytest.mark.slow, pytest.mark.contract]

READ_IN_EVERY_WAY = """set -e; cat cat >new; cp cp /tmp; ./run; readlink link; python3 -c '
import mmap, os
mmap.mmap(os.open("mapped", 0), 0, prot=mmap.PROT_READ)[0]
os.sendfile(os.open("/tmp/cp", os.O_WRONLY), os.open("sent", 0), 0, 2)'"""


async def test_forks_have_every_file_and_outlive_their_origin_and_checkpoint(either):
    service, stub = either
    async with await create(stub) as origin:
        await origin.output(FILL)
        before = await origin.output(DESCRIBE)
        made = await checkpoint(origin)
        assert await origin.output(DESCRIBE) == before
        await origin.output("echo later >later")
    assert made.size_bytes < 8 * MIB, "a hole takes no room"
    first, second = await asyncio.gather(fork(stub, made), fork(stub, made))
    await delete_checkpoint(stub, made)
    async with first, second:
        assert await first.output(DESCRIBE) == before
        change = """set -e; chmod 700 closed unreadable; cat closed/in/file unreadable
            python3 -c 'import os; os.rename("src", "moved")'; cat moved/deep/a.py
            echo more >>run; cat also-run; rm ~/file /tmp/file"""
        assert await first.output(change) == "hidden\nsecret\ncode\n#!/bin/sh\nmore\n"
        assert await second.output(DESCRIBE) == before

    def traces():
        files = [path.name for path in service.data_dir.glob("*/checkpoints/*")]
        return [name for name in files + PLATFORM.storage(service.data_dir) if made.id in name]

    await eventually(lambda: not traces())


async def test_a_fork_of_a_paused_fork_has_its_changes_and_deletions(either, build_image):
    _, stub = either
    image = build_image(
        f"FROM {BUSYBOX_IMAGE}\nRUN mkdir -p /workspace/data && cd /workspace && touch a b data/c\n"
        "VOLUME /workspace/data"
    )
    async with await create(stub, image=image) as origin:
        await origin.output("rm a; touch d data/e")
        made = await checkpoint(origin)
    async with await fork(stub, made) as child:
        await child.output("rm b d data/c; mkdir d; touch f")
        await pause(child)
        again = await checkpoint(child)
        assert await is_paused(child)
        await delete_checkpoint(stub, made)
        await resume(child)
        async with await fork(stub, again) as grandchild:
            for box in (child, grandchild):
                assert await box.output("ls -F . data") == ".:\nd/\ndata/\nf\n\ndata:\ne\n"


async def test_snapshots_and_tracking_work_in_a_fork(either):
    _, stub = either
    async with await create(stub) as origin:
        await origin.output(
            "for n in cat cp mapped sent unread edited; do echo 1 >$n; done; cp /bin/true run;"
            "ln -s nowhere link"
        )
        base = await Workspace(stub, origin.id).snapshot()
        await origin.output("echo 2 >edited", exec_id="once", epoch=5)
        await stub.TrackFiles(pb.TrackFilesRequest(sandbox_id=origin.id))
        made = await checkpoint(origin)
        use = await stub.ListFileUse(pb.ListFileUseRequest(sandbox_id=origin.id))
        if not IS_GVISOR:  # It ignores O_NOATIME, which only ever adds paths.
            assert {*use.read_paths} <= {b"link"}, "only a link can't be read without a trace"
    async with await fork(stub, made) as box:
        await stub.TrackFiles(pb.TrackFilesRequest(sandbox_id=box.id))
        await box.output(READ_IN_EVERY_WAY, exec_id="once", epoch=1)
        use = await stub.ListFileUse(pb.ListFileUseRequest(sandbox_id=box.id))
        assert list(use.read_paths) == b"cat cp link mapped run sent".split()
        assert use.reads_complete
        assert (list(use.changed_paths), list(use.created_paths)) == ([], [b"new"])
        assert (await Workspace(stub, box.id).sections(base)).keys() == {b"edited", b"new"}


async def test_a_forks_disk_limit_counts_what_it_inherited(either):
    _, stub = either
    async with await create(stub, limits={"disk_bytes": 32 * MIB}) as origin:
        await origin.output(f"head -c {20 * MIB} /dev/urandom >old")
        made = await checkpoint(origin)
    assert 20 * MIB < made.size_bytes < 21 * MIB
    with refused("INVALID_ARGUMENT", "CHECKPOINT_MISMATCH"):
        await fork(stub, made, limits={"disk_bytes": 16 * MIB})
    async with await fork(stub, made) as box:
        write = f"head -c {20 * MIB} /dev/urandom >/tmp/new"
        assert (await box.run(f"{write}; sleep 10")).reason == "DISK_LIMIT"
        await box.run("rm old /tmp/new")
        await box.output(write)


@needs("run_as_root", "writable_root")
async def test_a_writable_roots_changes_last_through_a_pause_and_two_forks(with_overlays):
    _, stub = with_overlays
    show = "stat -c '%u %a' /opt/new; cat /opt/new /etc/issue; ls /usr/bin/yes /var/mail 2>&-; true"
    async with await create(stub, run_as_root=True, writable_root=True) as origin:
        await origin.output(
            "echo new >/opt/new; chown 7 /opt/new; chmod 600 /opt/new; echo changed >/etc/issue;"
            "rm -r /usr/bin/yes /var/mail"
        )
        await pause(origin)
        made = await checkpoint(origin)
        await resume(origin)
        assert await origin.output(show) == "7 600\nnew\nchanged\n"
    assert made.size_bytes < MIB, "the image's own files are left out"
    async with await fork(stub, made) as child:
        again = await checkpoint(child)
    async with await fork(stub, again) as grandchild:
        assert await grandchild.output(show) == "7 600\nnew\nchanged\n"


async def test_the_files_are_of_one_moment_and_the_processes_go_on(either):
    _, stub = either
    count = "n=0; while :; do n=$((n+1)); : >$n; : >/tmp/$n; rm -f $((n-2)) /tmp/$((n-2)); done"
    latest = "ls | sort -n | tail -1; ls /tmp | sort -n | tail -1"
    async with await create(stub) as origin:
        await origin.run(count, exec_id="counter", background=True)
        await origin.output("until ls /tmp | grep -q .; do sleep 0.01; done")
        with refused("FAILED_PRECONDITION", "PROCESSES_RUNNING"):
            await checkpoint(origin, require_no_processes=True)
        made = await checkpoint(origin)
        assert made.process_count >= 1
        async with await fork(stub, made) as box:
            in_workspace, in_tmp = map(int, (await box.output(latest)).split())
            assert in_workspace - in_tmp in (0, 1)
            assert (await checkpoint(box, require_no_processes=True)).process_count == 0
        await origin.output(f"while [ -e {in_workspace} ]; do sleep 0.01; done")


async def test_a_shell_with_job_control_never_sees_its_job_stopped(with_archives):
    async with await create(with_archives[1]) as box:
        job = "sh -c 'echo; until [ -e go ]; do sleep 0.05; done'"
        shell = box.exec(
            f"set -m; {job}; echo status $?; true", exec_id="shell", terminal={"rows": 24}
        )
        await shell.read()
        for _ in range(20):
            await checkpoint(box)
        await box.run("touch go")
        assert (await box.run(exec_id="shell")).stdout.split() == [b"status", b"0"]
