"""The Python client of the sandbox service."""

import asyncio
import hashlib
import io
import os
import random
import sys
import tarfile
import uuid
from datetime import UTC, datetime, timedelta

import pytest

import workcell
from tests.integration.sdk.support import succeed
from tests.support.cable import Cable
from tests.support.folders import write
from tests.support.services import ROOT, eventually
from workcell import errors
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.slow

# More than one message may have.
LARGE = random.Random(0).randbytes(34 * 1024 * 1024)
LARGE_SUM = hashlib.sha256(LARGE).hexdigest().encode()
ECHO_SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 7000))
print("ready", flush=True)
while connection := server.accept()[0]:
    connection.sendall(connection.makefile("rb").read().upper())
    connection.close()
"""


@pytest.fixture
async def client(stack):
    async with workcell.SandboxClient(stack.sandbox.address) as connected:
        yield connected


@pytest.fixture
async def sandbox(client):
    async with client.sandbox() as created:
        yield created


async def test_a_sandbox_outlives_its_client_until_it_is_deleted(stack, client):
    request_id = uuid.uuid4().hex
    async with workcell.SandboxClient(stack.sandbox.address) as first:
        made = await first.create(request_id=request_id, ttl=600)
        assert (await first.create(request_id=request_id, ttl=600)).id == made.id
        await made.write_file("note", "blåbær")
    sandbox = await client.connect(made.id)
    assert await sandbox.read_file("note") == "blåbær".encode()
    assert made.id in [each.id for each in await client.sandboxes(page_size=1)]
    kept = await sandbox.keep_alive(timedelta(hours=1))
    assert kept.expire_time.ToDatetime(UTC) > datetime.now(UTC) + timedelta(minutes=55)
    assert [await sandbox.delete(), await sandbox.delete()] == [True, False]
    with pytest.raises(errors.NotFoundError):
        await client.connect(made.id)


async def test_large_input_arrives_once_across_cuts(stack):
    async with (
        Cable(stack.sandbox.address) as cable,
        workcell.SandboxClient(cable.address) as client,
    ):

        async def pieces():
            for start in range(0, len(LARGE), 5_000_000):
                asyncio.get_running_loop().call_later(0.02, cable.cut)
                yield LARGE[start : start + 5_000_000]

        async with client.sandbox() as sandbox:
            done = await sandbox.run("sha256sum", stdin=pieces())
    assert done.stdout.startswith(LARGE_SUM)


async def test_a_repeated_write_adds_only_what_is_new(sandbox):
    process = await sandbox.start("cat", open_stdin=True)
    for data in ("ab", "ab", "abcd"):
        await process.write(data, operation_id="one")
    await process.write("ab")
    await process.close_stdin()
    await process.close_stdin()
    assert (await process.wait()).stdout == b"abcdab"


async def test_a_throwaway_sandbox_takes_large_files_and_input(client, tmp_path):
    (tmp_path / "large").write_bytes(LARGE)
    before = await client.sandboxes()
    done = await client.run(
        "sha256sum a; head -c 3; echo $A",
        files={"a": tmp_path / "large"},
        stdin=LARGE,
        spec={"env": {"A": "1"}},
    )
    assert done.stdout == LARGE_SUM + b"  a\n" + LARGE[:3] + b"1\n"
    assert {each.id for each in await client.sandboxes()} <= {each.id for each in before}


async def test_input_that_fails_or_a_cancelled_call_kills_the_command(sandbox):
    async def broken():
        yield b"half"
        raise LookupError("no more")

    with pytest.raises(LookupError):
        await sandbox.run("cat && touch whole", stdin=broken())
    with pytest.raises(errors.InvalidArgumentError, match="'rb'"):
        await sandbox.run("cat && touch whole", stdin=io.StringIO("text"))

    running = asyncio.create_task(sandbox.run("echo $$ > pid; exec sleep 100"))

    async def names():
        return [entry.name for entry in await sandbox.list_directory()]

    assert await eventually(names) == ["pid"]
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    waited = await sandbox.run("while kill -0 $(cat pid); do sleep 0.05; done", timeout=20)
    assert waited.exit.reason == pb.EXIT_REASON_EXITED


async def test_a_terminal_and_signals(sandbox):
    process = await sandbox.start("read; stty size; sleep 100", terminal={"rows": 5})
    await process.resize(30, 100)
    await sandbox.process(process.id).write("\n")
    seen = b""
    async for reply in process.stream():
        if b"30 100" in (seen := seen + reply.stdout) and reply.stdout:
            await process.signal(9)
    assert reply.exit.code == 137
    other = await sandbox.start(["sleep", "100"])
    await sandbox.signal()
    assert (await other.wait()).exit.code == 143


async def test_files_inside_and_outside_the_workspace(sandbox, tmp_path):
    with pytest.raises(errors.PermissionDeniedError):
        await sandbox.write_file("/tmp/a", "x")
    outside = {"allow_outside_workspace": True}
    await sandbox.upload(write(tmp_path / "up", {"a": "one\n"}), path="/tmp/up", **outside)
    assert await sandbox.read_file("/tmp/up/a", offset=1, **outside) == b"ne\n"

    await sandbox.write_file("src/run.sh", io.BytesIO(b"echo old\n"), mode=0o755)
    await sandbox.write_file("src/z", b"")
    edited = await sandbox.edit_file("src/run.sh", {"old_string": "old", "new_string": "new"})
    assert "+echo new" in edited.diff and (await sandbox.run("src/run.sh")).stdout == b"new\n"
    assert [e.name for e in await sandbox.list_directory("src", page_size=1)] == ["run.sh", "z"]
    assert (await sandbox.glob("*.sh")).paths == ["src/run.sh"]
    assert (await sandbox.grep("NEW", ignore_case=True)).matches[0].path == "src/run.sh"

    await sandbox.download_archive(tmp_path / "src.tar", path="src")
    with tarfile.open(tmp_path / "src.tar") as archive:
        assert len(archive.getnames()) == 3
    assert (await sandbox.upload_archive(tmp_path / "src.tar", path="copy")).files == 2


async def test_a_download_is_whole_or_leaves_the_old_file(stack, tmp_path):
    target = write(tmp_path, {"target": "old"}) / "target"
    async with (
        Cable(stack.sandbox.address) as cable,
        workcell.SandboxClient(cable.address) as client,
        client.sandbox() as sandbox,
    ):
        with pytest.raises(errors.NotFoundError):
            await sandbox.download_file("missing", target)
        assert target.read_text() == "old"
        with pytest.raises(errors.InvalidArgumentError, match="regular file"):
            await sandbox.download_file("missing", tmp_path)
        await sandbox.run("seq 2000000 > numbers")
        cable.cut_before = b"\n1900000\n"
        await sandbox.download_file("numbers", target)
    assert target.read_text() == "".join(f"{number}\n" for number in range(1, 2_000_001))
    assert cable.cut_before is None and os.listdir(tmp_path) == ["target"]


async def test_a_checkpoint_starts_forks_and_a_paused_sandbox_is_found_by_its_labels(client):
    labels = {"test": uuid.uuid4().hex}
    async with client.sandbox(labels=labels) as sandbox:
        await sandbox.write_file("a", "saved")
        saved = await sandbox.checkpoint(labels=labels)
        await sandbox.write_file("a", "later")
        async with client.sandbox(checkpoint_id=saved.id) as fork:
            assert await fork.read_file("a") == b"saved"
        assert (await client.get_checkpoint(saved.id)).sandbox_id == sandbox.id
        assert [each.id for each in await client.checkpoints(labels=labels)] == [saved.id]
        await client.delete_checkpoint(saved.id)
        assert await client.checkpoints(labels=labels) == []

        await sandbox.pause()
        [paused] = await client.sandboxes(labels=labels, state=pb.SANDBOX_STATE_PAUSED)
        again = await client.connect(paused.id)
        with pytest.raises(errors.FailedPreconditionError):
            await again.read_file("a")
        assert (await again.resume()).state == pb.SANDBOX_STATE_RUNNING
        assert await again.read_file("a") == b"later"


async def test_a_cell_runs_once_across_a_cut_and_says_when_its_variables_are_gone(online):
    async with (
        Cable(online.sandbox.address) as cable,
        workcell.SandboxClient(cable.address) as client,
        client.sandbox() as sandbox,
    ):
        await sandbox.run_code("import time; runs = 0")
        cable.cut_before = b"second"
        cell = await sandbox.run_code(
            "runs += 1; print('first', flush=True); time.sleep(0.3); print('second'); runs"
        )
        assert (cable.cut_before, cell.stdout, cell.text) == (None, "first\nsecond\n", "1")
        await sandbox.pause()
        await sandbox.resume()
        cell = await sandbox.run_code("runs")
    assert cell.state_lost and cell.error.name == "NameError"


async def test_a_scoped_token_reaches_one_sandbox(stack, sandbox):
    async with workcell.Client(stack.agent.address) as agent:
        scoped = await agent.create_scoped_token(sandbox_id=sandbox.id, ttl=60)
    async with workcell.SandboxClient(stack.agent.address, token=scoped.token) as guest:
        shared = await guest.connect(sandbox.id)
        assert (await shared.run("cat", stdin=io.BytesIO(b"piped"))).stdout == b"piped"
        with pytest.raises(errors.PermissionDeniedError):
            await guest.create()


async def test_waiting_for_endless_output_stops_at_a_limit(sandbox):
    process = await sandbox.start(["yes"])
    with pytest.raises(errors.ResourceExhaustedError, match="stream"):
        await process.wait()


async def test_snapshots_and_patches(sandbox):
    await sandbox.write_file("a", "one\n")
    base = (await sandbox.snapshot()).snapshot_id
    await sandbox.track_files()
    await sandbox.run("echo two >> a")
    assert (await sandbox.file_use()).changed_paths == [b"a"]
    patch = await sandbox.diff(base)
    patched = await sandbox.apply_patch(base, patch, snapshot_only=True)
    assert (await sandbox.read_snapshot(patched, "a")).data == b"one\ntwo\n"


async def test_a_forwarded_port_carries_half_closed_connections(sandbox, caplog):
    async def ask(port, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(data)
        writer.write_eof()
        try:
            return await reader.read()
        finally:
            writer.close()

    async with sandbox.forward_port(7000) as port:
        assert await ask(port, b"") == b"" and "port 7000" in caplog.text
        server = await sandbox.start(["python3", "-c", ECHO_SERVER])
        await anext(server.stream())
        answers = await asyncio.gather(ask(port, b"a" * 3_000_000), ask(port, b"b"))
    assert answers == [b"A" * 3_000_000, b"B"]
    with pytest.raises(ConnectionRefusedError):
        await ask(port, b"")


async def test_fetch_goes_through_the_gate(client):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        assert (await client.fetch(url, allowed_hosts=["127.0.0.1"])).body == b"hi"
        with pytest.raises(errors.PermissionDeniedError):
            await client.fetch(url)


async def test_the_blocking_client_works_where_a_loop_is_running(stack):
    with workcell.BlockingSandboxClient(stack.sandbox.address) as client:
        with client.sandbox() as sandbox:
            sandbox.write_file("a", "text")
            assert client.connect(sandbox.id).run("cat a").stdout == b"text"
            assert [reply.exit.code for reply in sandbox.stream("exit 3")] == [3]
            process = sandbox.start("cat", open_stdin=True)
            process.write("typed")
            assert next(process.stream()).stdout == b"typed"
            with pytest.raises(errors.NotFoundError):
                sandbox.read_file("missing")
        assert sandbox.id not in [each.id for each in client.sandboxes()]


async def test_the_blocking_client_refuses_a_forked_child_where_it_would_hang(stack):
    script = """
import os, signal, sys, workcell
with workcell.BlockingSandboxClient(sys.argv[1]):
    if os.fork():
        os.wait()
    else:
        signal.alarm(10)
        try:
            workcell.BlockingSandboxClient(sys.argv[1])
        except workcell.WorkcellError as error:
            print(error, flush=True)
        os._exit(0)
"""
    assert "spawn" in await succeed(sys.executable, "-c", script, stack.sandbox.address, cwd=ROOT)


@pytest.mark.parametrize("blank", ["", None])
async def test_a_blank_id_is_as_good_as_none(sandbox, blank):
    replies = [each async for each in sandbox.stream("true", exec_id=blank, background=True)]
    assert replies[0].HasField("started")


@pytest.mark.parametrize("command", ["", []])
async def test_an_empty_command_is_named(sandbox, command):
    with pytest.raises(errors.InvalidArgumentError, match="command is empty"):
        await sandbox.run(command)
