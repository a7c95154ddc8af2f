import asyncio
import random
import secrets
from datetime import timedelta
from functools import partial

import pytest

from sandbox_service.guest import layout
from tests.support.sandboxes import MIB, collect, create, has_stopped, is_running, refused
from tests.support.services import DEBIAN_IMAGE, eventually
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.contract


def new_id():
    return secrets.token_hex(4)


async def test_a_command_gives_its_output_and_exit(box):
    ran = await box.run("echo out; echo err >&2; pwd; exit 3")
    assert (ran.stdout, ran.stderr) == (b"out\n/workspace\n", b"err\n")
    assert (ran.code, ran.reason) == (3, "EXITED")


async def test_many_short_lines_come_in_at_most_a_message_a_millisecond(box):
    script = "for n in $(seq 0 1999); do echo $n; done"
    *pieces, last = [reply async for reply in box.exec(script)]
    assert b"".join(piece.stdout for piece in pieces).split() == [b"%d" % n for n in range(2000)]
    assert len(pieces) <= last.exit.duration.ToMilliseconds() + 2


async def test_a_little_output_comes_while_its_command_runs(box):
    call = box.exec("printf a; printf b >&2; sleep 600")
    assert [(await call.read()).stdout, (await call.read()).stderr] == [b"a", b"b"]
    call.cancel()


async def test_a_throwaway_sandbox_takes_files_and_stdin(stub, image):
    request = pb.ExecRequest(
        spec={"image": image}, files={"a/b.txt": b"file "}, stdin=b"stdin", command="cat a/b.txt -"
    )
    assert (await collect(stub.Exec(request))).stdout == b"file stdin"


async def test_argv_takes_no_shell_and_cwd_and_env_apply(stub):
    async with await create(stub, env={"A": "spec", "B": "spec"}) as box:
        await box.run("mkdir sub")
        assert await box.output("", argv=["echo", "$A *"]) == "$A *\n"
        said = await box.output("echo $A $B $PWD", cwd="sub", env={"B": "é"})
        assert said == "spec é /workspace/sub\n"


async def test_a_program_that_cannot_run_is_named(box):
    missing = await box.run(argv=["no-such-program"])
    assert (missing.code, missing.stderr) == (127, b"no-such-program: command not found\n")
    assert (await box.run(argv=["/etc/passwd"])).code == 126
    with refused("INVALID_ARGUMENT", "BAD_CWD"):
        await box.run("true", cwd="missing")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"command": "a", "argv": ["b"]},
        {"argv": [""]},
        {"command": "a\0"},
        {"command": "a", "env": {"A=": "b"}},
        {"command": "a", "background": True},
        {"command": "a", "files": {"a": b""}},
        {"command": "a", "timeout": timedelta(seconds=-1)},
        {"command": "a", "timeout": timedelta(days=2)},
        {"command": "a", "max_output_bytes": 1 << 40},
        {"command": "a", "allowed_hosts": ["not a host"]},
        {"command": "a" * (9 * MIB)},
    ],
    ids=lambda fields: "+".join(fields),
)
async def test_a_bad_request_is_refused(shared_box, fields):
    with refused("INVALID_ARGUMENT"):
        await shared_box.run(**fields)


async def test_an_exec_id_runs_once_and_replays_from_an_offset(box):
    name, script = new_id(), "echo x >>runs; printf abc; sleep 0.1; printf def >&2; exit 4"
    first, second = await asyncio.gather(*(box.run(script, exec_id=name) for _ in range(2)))
    assert first == second == await box.run(exec_id=name)
    assert (first.stdout, first.stderr, first.code) == (b"abc", b"def", 4)
    rest = await box.run(script, exec_id=name, offset=4, timeout=timedelta(seconds=9))
    assert (rest.stdout, rest.stderr, rest.code) == (b"", b"ef", 4)
    assert await box.output("cat runs") == "x\n"
    with refused("ALREADY_EXISTS"):
        await box.run("other", exec_id=name)
    with refused("NOT_FOUND", "EXEC_NOT_FOUND"):
        await box.run(exec_id="unknown")


async def test_a_command_whose_output_was_evicted_still_does_not_run_again(stub):
    async with await create(stub) as box:
        script = "echo x >>runs; printf abc; exit 5"
        await box.run(script, exec_id="old")
        for number in range(140):
            await box.run("printf %32000s", exec_id=str(number))
        late = await box.run(script, exec_id="old")
        assert (late.stdout, late.code, late.exit.dropped_bytes) == (b"", 5, 3)
        assert await box.output("cat runs") == "x\n"


async def test_hanging_up_kills_only_a_command_with_no_id(box):
    for fields in (
        {"command": "echo; sleep 301", "exec_id": new_id()},
        {"command": "echo; sleep 302"},
    ):
        call = box.exec(**fields)
        await call.read()
        await eventually(lambda: is_running(box, "sleep 30"))
        call.cancel()
    await eventually(lambda: has_stopped(box, "sleep 302"))
    await eventually(lambda: is_running(box, "sleep 301"))


async def test_a_background_command_takes_streamed_stdin(box):
    name, bulk = new_id(), bytes(range(256)) * 12_000
    call = box.exec("cat", exec_id=name, background=True, open_stdin=True, stdin=b"first ")
    assert [reply.WhichOneof("event") async for reply in call] == ["started"]
    write = partial(pb.WriteStdinRequest, sandbox_id=box.id, exec_id=name)
    await box.stub.WriteStdin(write(data=bulk))
    await box.stub.WriteStdin(write(data=b" last", close=True))
    assert (await box.run(exec_id=name)).stdout == b"first " + bulk + b" last"
    with refused("FAILED_PRECONDITION", "STDIN_CLOSED"):
        await box.stub.WriteStdin(write(data=b"late"))


async def test_large_stdin_arrives_whole(box):
    data = random.Random(1).randbytes(5 * MIB)
    assert (await box.run("cat", stdin=data)).stdout == data
    assert (await box.run("true", stdin=data)).code == 0


async def test_a_signal_reaches_one_command_or_all(box):
    one, other = new_id(), new_id()
    trapped = box.exec("trap 'exit 9' USR1; echo; while :; do sleep 0.05; done", exec_id=one)
    await trapped.read()
    await box.run("sleep 300", exec_id=other, background=True)
    await box.stub.Signal(pb.SignalRequest(sandbox_id=box.id, exec_id=one, signal=10))
    assert (await box.run(exec_id=one)).code == 9
    await eventually(lambda: is_running(box, "sleep 300"))
    await box.stub.Signal(pb.SignalRequest(sandbox_id=box.id))
    ended = await box.run(exec_id=other)
    assert (ended.code, ended.reason) == (143, "KILLED")


async def test_kill_descendants_leaves_nothing(box):
    ran = await box.run("setsid sleep 300 & sleep 300 &", kill_descendants=True)
    assert (ran.code, ran.reason) == (0, "EXITED")
    assert not await is_running(box, "sleep 300")


async def test_a_terminal_echoes_resizes_and_interrupts(box):
    name = new_id()
    script = "stty size; read line; stty size; echo got $line >&2; exec cat"
    call = box.exec(script, exec_id=name, terminal={"rows": 10, "columns": 40})
    target = {"sandbox_id": box.id, "exec_id": name}

    async def until(ending, seen=b""):
        while not seen.endswith(ending):
            seen += (await call.read()).stdout
        return seen

    assert await until(b"\r\n") == b"10 40\r\n"
    await box.stub.ResizeTerminal(
        pb.ResizeTerminalRequest(**target, size={"rows": 5, "columns": 9})
    )
    await box.stub.WriteStdin(pb.WriteStdinRequest(**target, data=b"hi\n"))
    assert await until(b"got hi\r\n") == b"hi\r\n5 9\r\ngot hi\r\n"
    await box.stub.WriteStdin(pb.WriteStdinRequest(**target, data=b"\x03"))
    assert (await box.run(exec_id=name)).code == 130


async def test_an_older_epoch_is_fenced_out(stub):
    box = await create(stub)
    await stub.GetSandbox(pb.GetSandboxRequest(sandbox_id=box.id, epoch=5))
    for stale in (
        lambda: box.run("touch stale", epoch=4),
        lambda: stub.Signal(pb.SignalRequest(sandbox_id=box.id, epoch=4)),
        lambda: stub.WriteFile([pb.WriteFileRequest(sandbox_id=box.id, path="stale", epoch=4)]),
        lambda: box.delete(epoch=4),
    ):
        with refused("FAILED_PRECONDITION", "STALE_EPOCH"):
            await stale()
    assert await box.output("ls") == await box.output("ls", epoch=5) == ""
    await box.delete(epoch=6)


async def test_read_only_refuses_every_write(box):
    await box.run("echo old >file; mkdir folder")
    state = "ls -lRA . /tmp; stat -c %y file; cat file"
    before = await box.output(state)
    for script in (
        *("echo new >>file", ": >file", "touch new", "touch /tmp/new", "touch file", "rm file"),
        *("chmod 600 file", "mv file moved", "ln -s file link", "mkdir new", "rmdir folder"),
    ):
        assert (await box.run(script, read_only=True)).code != 0, script
    assert await box.output(state, read_only=True) == before
    await box.output("touch later")


async def test_an_upload_that_is_cut_off_leaves_no_file_and_may_be_repeated(box):
    first = pb.WriteFileRequest(sandbox_id=box.id, path="f", data=b"half", operation_id=new_id())
    for _ in range(10):
        call = box.stub.WriteFile()
        await call.write(first)
        await box.run("true")
        call.cancel()
    whole = await box.stub.WriteFile([first, pb.WriteFileRequest(data=b" and half")])
    assert (whole.created, await box.output("cat f")) == (True, "half and half")


async def test_a_port_is_forwarded_both_ways_with_half_close(stub):
    server = """if True:
        import socket
        with socket.create_server(("127.0.0.1", 8000)) as server:
            print(flush=True)
            connection, _ = server.accept()
            connection.sendall(connection.makefile("rb").read()[::-1])"""
    data = random.Random(2).randbytes(3 * MIB)
    async with await create(stub, image=DEBIAN_IMAGE) as box:
        first = pb.ForwardPortRequest(sandbox_id=box.id, port=8000)
        with refused("FAILED_PRECONDITION", "PORT_CLOSED"):
            await stub.ForwardPort([first]).read()
        await box.exec(argv=["python3", "-c", server], exec_id="server").read()
        replies = stub.ForwardPort([first, pb.ForwardPortRequest(data=data)])
        assert b"".join([reply.data async for reply in replies]) == data[::-1]


async def test_read_only_holds_on_a_kernel_without_landlock(stub):
    program = """if True:
        import os, sys
        from guest import kernel
        kernel._landlock = lambda: False
        kernel.forbid_writes()
        os.execv("/bin/sh", ["sh", "-c", sys.argv[1]])"""
    script = (
        "echo new >>file; true >file; rm file; mv file moved; mkdir new; touch new; cat file; ls"
    )
    async with await create(stub) as box:
        await box.run("echo old >file")
        ran = await box.run(argv=[*layout.tool("python3"), "-c", program, script])
        assert (ran.stdout, ran.stderr.count(b"Read-only file system")) == (b"old\nfile\n", 6)


@pytest.mark.parametrize("name", ["KILL", "STOP"])
async def test_file_operations_survive_a_signal_to_every_process(box, name):
    for _ in range(3):
        await box.stub.WriteFile([pb.WriteFileRequest(sandbox_id=box.id, path="f", data=b"x")])
        assert await box.output(f"cat f; rm f; kill -{name} -1") == "x"


async def test_an_upload_that_is_refused_early_is_always_answered(shared_box):
    request = pb.WriteFileRequest(sandbox_id=shared_box.id, path="/outside", data=b"x")
    for _ in range(100):
        with refused("PERMISSION_DENIED"):
            await shared_box.stub.WriteFile([request], timeout=60)
