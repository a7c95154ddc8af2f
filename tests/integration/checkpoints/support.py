"""Calls and scripts that the tests of checkpoints and pauses share."""

from contextlib import asynccontextmanager

from tests.support.platforms import IS_GVISOR, PLATFORM
from tests.support.sandboxes import Stub, create
from tests.support.services import ServiceProcess
from workcell.sandbox import v1 as pb

ROOT_ALLOWED = {"WORKCELL_ALLOW_ROOT": 1, "WORKCELL_ALLOW_WRITABLE_ROOT": 1}
# gVisor has no extended attributes, and keeps a named pipe only in its own memory.
_PIPE_AND_ATTRIBUTE = r"""mkfifo pipe
python3 -c 'import os; os.setxattr("src/deep/a.py", "user.note", b"\0kept")'"""
# Every kind of file and status, in each of a sandbox's folders.
FILL = rf"""set -e
mkdir -p src/deep empty closed/in; echo code >src/deep/a.py; echo hidden >closed/in/file
echo '#!/bin/sh' >run; chmod 4751 run; ln run also-run; ln -s src/nowhere link
echo odd >"$(printf 'new\nline \377')"; echo secret >unreadable
truncate -s 100M sparse; echo middle | dd of=sparse bs=1M seek=50 conv=notrunc status=none
{"" if IS_GVISOR else _PIPE_AND_ATTRIBUTE}
echo home >~/file; echo tmp >/tmp/file; touch -d 2001-02-03T04:05:06.789 src/deep/a.py src
chmod 0 unreadable closed; chmod 555 src/deep; chmod 750 ."""
DESCRIBE = r"""
find . ~ /tmp -path ./closed -prune -printf '%p %m\n' -o -type d -printf '%p %m %u %T@\n' \
  -o -printf '%p %y %m %u %s %n %l %T@\n' | sort | tr '\377' '?'
cat src/deep/a.py ~/file /tmp/file; dd if=sparse bs=7 skip=50M count=1 iflag=skip_bytes status=none
[ ! -p pipe ] || python3 -c 'import os; print(os.getxattr("src/deep/a.py", "user.note"))'"""


async def checkpoint(box, **fields):
    request = pb.CreateCheckpointRequest(sandbox_id=box.id, **fields)
    return (await box.stub.CreateCheckpoint(request)).checkpoint


async def checkpoints(stub, **fields):
    return list((await stub.ListCheckpoints(pb.ListCheckpointsRequest(**fields))).checkpoints)


async def delete_checkpoint(stub, made):
    await stub.DeleteCheckpoint(pb.DeleteCheckpointRequest(checkpoint_id=made.id))


async def fork(stub, made, request_id="", **spec):
    return await create(stub, request_id, checkpoint_id=made.id, **spec)


async def pause(box, **fields):
    request = pb.PauseSandboxRequest(sandbox_id=box.id, **fields)
    return (await box.stub.PauseSandbox(request)).sandbox


async def resume(box, **fields):
    request = pb.ResumeSandboxRequest(sandbox_id=box.id, **fields)
    return (await box.stub.ResumeSandbox(request)).sandbox


async def peek(box):
    return (await box.stub.GetSandbox(pb.GetSandboxRequest(sandbox_id=box.id, peek=True))).sandbox


async def is_paused(box):
    return (await peek(box)).state == pb.SANDBOX_STATE_PAUSED


async def sandbox_ids(stub, **fields):
    return {s.id for s in (await stub.ListSandboxes(pb.ListSandboxesRequest(**fields))).sandboxes}


def leftovers(service):
    """All that it has on the platform, and the files of its sandboxes and checkpoints."""
    folder = service.data_dir
    return [*PLATFORM.containers(folder), *PLATFORM.storage(folder), *folder.glob("*sandbox-*/*/*")]


@asynccontextmanager
async def lasting_service(data_dir, **variables):
    """One that keeps its sandboxes across restarts, with a stub that outlasts them."""
    service = ServiceProcess("sandbox_service", data_dir, WORKCELL_POOL_SIZE=0, **variables)
    try:
        async with service, service.channel() as channel:
            yield service, Stub(channel)
    finally:
        PLATFORM.clear(service.data_dir)


async def start_again(service, stub):
    await service.start()
    await stub.ListSandboxes(pb.ListSandboxesRequest(), wait_for_ready=True)
