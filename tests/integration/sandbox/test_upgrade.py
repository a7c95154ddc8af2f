"""Today's service takes over a sandbox that the released one started."""

import asyncio
import subprocess
import sys

import pytest

from tests.support.sandboxes import Stub, containers_of, create
from tests.support.services import ROOT, ServiceProcess
from tests.support.workspace import Workspace, refused
from workcell.sandbox import v1 as pb

RELEASE = "9e6343b"
WAITING = "echo one; until [ -e /tmp/go ]; do sleep 0.02; done; echo two"


@pytest.fixture
def release(tmp_path):
    """The release's source, from this repository's history."""
    (folder := tmp_path / "release").mkdir()
    command = ["git", "archive", RELEASE, "sandbox_service", "workcell"]
    archive = subprocess.run(command, cwd=ROOT, check=False, stdout=subprocess.PIPE)
    if archive.returncode:
        pytest.skip(f"This checkout's history does not reach the release, {RELEASE}.")
    subprocess.run(["tar", "-x"], cwd=folder, check=True, input=archive.stdout)
    return folder


@pytest.fixture
async def service(tmp_path, release, engine):
    """Starts as the release. Once it is stopped, `start` brings up today's code."""
    service = ServiceProcess("sandbox_service", tmp_path / "data", WORKCELL_POOL_SIZE=0)
    service.process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "sandbox_service", "--listen", service.address),
        env=service.environment,
        cwd=release,
        stdout=subprocess.PIPE,
    )
    try:
        service.address = (await service.process.stdout.readline()).decode().split()[-1]
        yield service
    finally:
        await service.stop()
        for container in containers_of(service):
            engine.api.remove_container(container["Id"], v=True, force=True)


async def test_an_older_guest_keeps_its_files_snapshots_and_commands(service):
    async with service.channel() as channel:
        box = await create(Stub(channel, "tenant"))
        old = Workspace(box.stub, box.id)
        await old.write("kept", b"before\r\n")
        base = await old.snapshot()
        await old.run(WAITING, exec_id="waiting", background=True)
    await service.stop()
    await service.start()

    async with service.channel() as channel:
        box = Workspace(Stub(channel, "tenant"), box.id)
        for call in (
            lambda: box.call("ReadSnapshot", snapshot_id=base, path="kept"),
            lambda: box.call("TrackFiles"),
            lambda: box.snapshot(new_files=pb.NEW_FILES_EXCLUDE_CHANGES),
            lambda: box.write("kept", b"lost\n", keep_format=True),
            lambda: box.run("rm kept", downloads_only=True),
        ):
            with refused("FAILED_PRECONDITION", "GUEST_OUTDATED", "new sandbox"):
                await call()
        assert await box.tree() == {"kept": b"before\r\n"}
        await box.edit("kept", "before", "after")
        await box.write("/workspace/new", b"1")
        assert (await box.sections(base)).keys() == {b"kept", b"new"}
        assert await box.sh("touch /tmp/go; cat kept; stat -c %a new") == "after\r\n644\n"
        assert (await box.run(exec_id="waiting")).stdout == b"one\ntwo\n"
    assert "Traceback" not in service.log()
