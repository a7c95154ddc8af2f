"""An interactive or background command's reader gets any amount of output."""

import zlib

import grpc
import pytest

from tests.support.sandboxes import MIB, create, refused
from workcell.sandbox import v1 as pb

REPL = "while read size; do head -c $size /dev/zero; done"


@pytest.fixture
async def box(stub):
    async with await create(stub) as box:
        yield box


async def test_a_repl_never_falls_silent_and_can_be_attached_to_again(box):
    async def run_cell(replies):
        request = pb.WriteStdinRequest(sandbox_id=box.id, exec_id="repl", data=b"%d\n" % MIB)
        await box.stub.WriteStdin(request)
        size = 0
        while size < MIB:
            size += len((await replies.read()).stdout)
        assert size == MIB

    await box.run(REPL, exec_id="repl", open_stdin=True, background=True)
    for offset in (0, 20 * MIB):
        replies = box.exec(exec_id="repl", offset=offset)
        for _ in range(20):
            await run_cell(replies)
        replies.cancel()

    with refused("FAILED_PRECONDITION", "OUTPUT_EXPIRED"):
        await box.run(exec_id="repl")
    await box.stub.WriteStdin(pb.WriteStdinRequest(sandbox_id=box.id, exec_id="repl", close=True))
    again, late = await box.run(exec_id="repl", offset=30 * MIB), await box.run(exec_id="repl")
    assert (len(again.stdout), again.exit.dropped_bytes) == (10 * MIB, 0)
    assert (late.stdout, late.exit.dropped_bytes) == (b"", 40 * MIB)


async def test_a_command_that_outruns_its_reader_is_held_back(box):
    script = "head -c 1000003 /dev/urandom >piece; for n in $(seq 70); do cat piece; done"
    ran = await box.run(script, exec_id="fast", open_stdin=True)

    assert (len(ran.stdout), ran.exit.dropped_bytes) == (70 * 1000003, 0)
    assert zlib.crc32(ran.stdout) == zlib.crc32((await box.run("cat piece")).stdout * 70)


async def test_but_not_for_good_by_one_that_has_stopped_reading(box):
    size = 120 * MIB
    replies = box.exec(f"head -c {size} /dev/zero; touch ended", exec_id="stall", open_stdin=True)
    got = len((await replies.read()).stdout)

    await box.output("until [ -e ended ]; do sleep 0.1; done")

    while (reply := await replies.read()) is not grpc.aio.EOF:
        got, ending = got + len(reply.stdout), reply.exit
    assert ending.dropped_bytes == size - got > 0


async def test_a_cap_that_is_given_holds(box):
    ran = await box.run("seq 9999", exec_id="capped", open_stdin=True, max_output_bytes=100)

    assert len(ran.stdout) == 100 and ran.stdout.endswith(b"9999\n")
