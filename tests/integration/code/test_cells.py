"""RunCode, on the default image's real kernel."""

import asyncio
import base64
import json
import signal

import pytest

import workcell
from sandbox_service.guest.layout import KERNEL_SERVER_PORT
from sandbox_service.kernel_server.contexts import MAX_KERNELS
from sandbox_service.kernel_server.kernel import INTERRUPT_GRACE_SECONDS
from sandbox_service.kernel_server.script import SCRIPT
from tests.integration.code.support import Ran, run, start
from tests.support.sandboxes import MIB, Box, Stub, create, refused
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE, TOKEN, ServiceProcess, eventually
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.slow

FOREVER = "print('started', flush=True)\nwhile True: pass"

BREAK_THE_REPLY = (
    "shell, hook = get_ipython(), 'user_expressions'\n"
    "setattr(shell, hook, lambda _: [delattr(shell, hook), 1 / 0])"
)


async def test_variables_last_between_calls_and_output_keeps_its_stream(box):
    first = await run(box, "import sys\nx = 20\nprint('é\\r\\n✓'); print('b', file=sys.stderr)")

    assert (first.stdout, first.stderr, first.of("result")) == ("é\r\n✓\n", "b\n", [])
    assert (await run(box, "x + 22")).value == "42"
    assert (await run(box, "\ufeffx = 1\r\n\r\nx + 1\r\n")).value == "2"
    assert (await run(box, "")).events == []


async def test_the_largest_cell_can_be_a_sandboxs_first(stub):
    async with await create(stub) as own:
        assert (await run(own, f"len('{chr(1) * (MIB - 7)}')")).value == str(MIB - 7)


async def test_a_cell_has_the_files_user_and_confinement_of_a_command(box):
    await box.output("echo 'raise SystemExit' | tee json.py >zmq.py; echo 'n = 7' >mine.py")
    await run(box, "", restart=True)

    assert (await run(box, "import mine, os; os.getcwd(), mine.n")).value == "('/workspace', 7)"
    assert (await run(box, "!id -u")).stdout.strip() == (await box.output("id -u")).strip()
    assert "Read-only" in (await run(box, "open('/etc/x', 'w')")).error.message
    assert (await run(box, "[v for v in os.environ if 'WORKCELL' in v]")).value == "[]"
    await box.output("rm json.py zmq.py")


async def test_a_package_installed_after_the_kernel_started_can_be_imported(box):
    await run(box, "1")
    await box.output("echo 'n = 3' >$(python3 -m site --user-site)/late.py")

    assert (await run(box, "import late; late.n")).value == "3"
    assert (await box.run("python3 -c 'import IPython'")).code == 1


async def test_results_come_in_each_of_their_forms(box):
    ran = await run(
        box,
        "from IPython.display import HTML, JSON, Image\n"
        "display(JSON({'a': [1]}), Image(b'\\x89PNG\\r\\n\\x1a\\n', format='png'))\n"
        "HTML('<b>x</b>')",
    )

    as_json, image, value = ran.of("result")
    assert json.loads(as_json.data["application/json"]) == {"a": [1]}
    assert base64.b64decode(image.data["image/png"]) == b"\x89PNG\r\n\x1a\n"
    assert (value.data["text/html"], value.is_value, image.is_value) == ("<b>x</b>", True, False)
    assert "number of items" in (await run(box, "len?")).stdout


async def test_an_exception_has_a_plain_traceback_and_keeps_what_ran_before_it(box):
    error = (await run(box, "kept = 1\ndef divide(): return 1 / 0\ndivide()")).error

    assert (error.name, error.message) == ("ZeroDivisionError", "division by zero")
    assert (error.reason, error.state_lost) == (pb.CODE_ERROR_REASON_EXCEPTION, False)
    assert "in divide" in error.traceback and "\x1b" not in error.traceback
    assert (await run(box, "kept")).value == "1"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("def (", "SyntaxError"),
        ("%no_such_magic", "UsageError"),
        ("input()", "StdinNotImplementedError"),
        (BREAK_THE_REPLY, "KernelError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("raise ValueError('x' * 10**7)", "ValueError"),
    ],
)
async def test_every_kind_of_failure_is_an_error(box, code, name):
    error = (await run(box, code, seconds=20)).error

    assert (error.name, error.state_lost) == (name, False)


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "import time; time.sleep(99)",
        "import asyncio; await asyncio.sleep(99)",
        "import subprocess; subprocess.run(['sleep', '99'])",
        "while True: print('x', flush=True)",
    ],
)
async def test_a_timeout_interrupts_the_cell_and_keeps_the_variables(box, code):
    await run(box, "before = 5")

    error = (await run(box, code, seconds=0.3)).error

    assert (error.reason, error.state_lost) == (pb.CODE_ERROR_REASON_TIMEOUT, False)
    assert (await run(box, "before")).value == "5"


async def test_a_cell_that_ignores_the_interrupt_loses_its_kernel(box):
    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(99)"

    error = (await run(box, deaf, seconds=0.5)).error

    assert (error.reason, error.state_lost) == (pb.CODE_ERROR_REASON_TIMEOUT, True)
    assert "did not stop" in (await run(box, "1")).events[0].state_lost.message


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os._exit(7)", "code 7"),
        ("exit()", "exited"),
        ("import os; os.kill(os.getppid(), 9); os._exit(0)", "were killed"),
    ],
)
async def test_a_dead_kernel_is_reported_and_replaced(box, code, cause):
    await run(box, "gone = 1")

    error = (await run(box, code)).error
    after = await run(box, "gone")

    assert (error.reason, error.state_lost) == (pb.CODE_ERROR_REASON_KERNEL_DIED, True)
    assert cause in error.message
    assert after.events[0].HasField("state_lost") and after.error.name == "NameError"
    assert not (await run(box, "1")).of("state_lost")


async def test_a_pause_keeps_files_and_the_next_cell_of_each_context_is_told_of_the_rest(stub):
    async with await create(stub) as own:
        await run(own, "x = open('kept', 'w').write('a')", run_id="before")
        busy = start(own, FOREVER, context="other")
        await busy.read()

        await stub.PauseSandbox(pb.PauseSandboxRequest(sandbox_id=own.id))
        with refused("FAILED_PRECONDITION", "SANDBOX_PAUSED"):
            await busy.read()
        with refused("FAILED_PRECONDITION", "SANDBOX_PAUSED"):
            await run(own, "x")
        await stub.ResumeSandbox(pb.ResumeSandboxRequest(sandbox_id=own.id))

        with refused("FAILED_PRECONDITION", "OUTPUT_EXPIRED"):
            await run(own, "x = open('kept', 'w').write('a')", run_id="before")
        for context in ("", "other"):
            after = await run(own, "open('kept').read(), 'x' in vars()", context=context)
            assert "paused" in after.events[0].state_lost.message
            assert after.value == "('a', False)"
        assert not (await run(own, "1")).of("state_lost")


async def test_a_fork_is_told_that_it_has_no_variables_and_the_original_keeps_them(stub):
    async with await create(stub) as own:
        await run(own, "x = 1", run_id="first")
        saved = await stub.CreateCheckpoint(pb.CreateCheckpointRequest(sandbox_id=own.id))
        async with await create(stub, checkpoint_id=saved.checkpoint.id) as fork:
            forked = await run(fork, "x", run_id="first")

        assert forked.of("state_lost") and forked.error.name == "NameError"
        assert (await run(own, "x")).value == "1"


async def test_the_sandboxs_memory_limit_holds_for_a_cell(stub):
    async with await create(stub, limits={"memory_bytes": 256 * MIB}) as small:
        assert "memory limit" in (await run(small, "b'x' * 10**9")).error.message
        assert (await run(small, "1 + 1")).value == "2"


async def test_a_cell_can_empty_a_full_disk(stub):
    async with await create(stub, limits={"disk_bytes": 8 * MIB}) as small:
        fill = "while True: time.sleep(0.02); open(str(time.time()), 'wb').write(bytes(10**6))"
        assert "too large" in (await run(small, f"import os, time\n{fill}")).error.message
        ran = await run(small, "len([os.remove(name) for name in os.listdir()]) > 0", run_id="a")
        assert ran.value == "True"


async def test_contexts_have_their_own_variables_and_do_not_wait_for_each_other(box):
    await run(box, "whose = 'default'")
    busy = start(box, FOREVER, context="other")
    await busy.read()

    assert (await run(box, "whose")).value == "'default'"
    assert "never started" in (await run(box, "1", 0.2, context="other")).error.message
    restarted = await run(box, "whose", context="other", restart=True)
    assert restarted.error.name == "NameError" and not restarted.of("state_lost")
    assert "was restarted" in (await busy.read()).error.message


async def test_cells_of_one_context_take_turns(box):
    await run(box, "import time; n = 0")
    step = "was = n; time.sleep(0.01); n = was + 1; n"

    ran = await asyncio.gather(*(run(box, step) for _ in range(10)))

    assert sorted(int(each.value) for each in ran) == list(range(1, 11))


async def test_contexts_are_bounded_and_can_be_freed(stub):
    async with await create(stub, limits={"cpus": 2}) as own:
        await asyncio.gather(*(run(own, "1", context=str(n)) for n in range(MAX_KERNELS)))
        with refused("RESOURCE_EXHAUSTED", "TOO_MANY_CONTEXTS"):
            await run(own, "1", run_id="again")
        await run(own, "", context="0", restart=True)
        assert (await run(own, "1", run_id="again")).value == "1"


async def test_output_is_bounded_and_the_error_still_comes(box):
    ran = await run(box, "print('é' * 10**6); display(1); 1 / 0", max_output_bytes=1001)

    assert ran.stdout == "é" * 500 + "…"
    assert ran.stderr == "\n[the output past 1,001 bytes was dropped]\n"
    assert ran.error.name == "ZeroDivisionError" and not ran.of("result")
    assert 16 * MIB >= len((await run(box, "print('x' * 30_000_000)")).stdout) > 15 * MIB


async def test_a_form_that_no_client_could_take_is_dropped_with_a_note(box):
    ran = await run(box, "display({'text/html': 'x' * 5_000_000, 'text/plain': 'p'}, raw=True)")

    assert [dict(result.data) for result in ran.of("result")] == [{"text/plain": "p"}]
    assert "text/html was dropped" in ran.stderr


async def test_hanging_up_interrupts_a_cell_with_no_run_id(box):
    call = start(box, f"survivor = 1\n{FOREVER}")
    await call.read()
    call.cancel()

    assert (await run(box, "survivor", seconds=30)).value == "1"


async def interrupt(box, **fields):
    await box.stub.InterruptCode(pb.InterruptCodeRequest(sandbox_id=box.id, **fields))


async def test_an_interrupt_reaches_the_cell_with_its_run_id_or_all_of_a_context(box):
    busy = start(box, f"mine = 1\n{FOREVER}", run_id="busy")
    await anext(rest := aiter(busy))
    waiting = asyncio.create_task(run(box, "mine = 2", run_id="waiting"))

    async def has_ended():
        await interrupt(box, run_id="waiting")
        return waiting.done()

    await interrupt(box, context="another")
    await eventually(has_ended)
    assert "never started" in waiting.result().error.message
    assert "still runs" in (await run(box, "1", seconds=0.3)).error.message
    await interrupt(box)

    error = Ran([event async for event in rest]).error
    assert (error.reason, error.name) == (pb.CODE_ERROR_REASON_INTERRUPTED, "KeyboardInterrupt")
    assert (await run(box, "mine")).value == "1"


async def test_a_cell_that_is_slow_to_heed_an_interrupt_keeps_its_kernel(box):
    await run(box, "import signal, time; slow = 1")
    deaf = "signal.signal(2, signal.SIG_IGN); print(flush=True); time.sleep"
    await start(box, f"{deaf}({INTERRUPT_GRACE_SECONDS + 1})", run_id="deaf").read()

    await interrupt(box, run_id="deaf")

    assert (await run(box, "slow")).value == "1"


async def test_a_reply_that_arrives_just_as_a_cell_is_sent_hides_no_later_one(box):
    """No caller can time this, so a script drives the server's own class."""
    race = """
import asyncio, pathlib, time
from sandbox_service.kernel_server.cell import Cell
from sandbox_service.kernel_server.kernel import Kernel

async def race():
    kernel = Kernel("python", pathlib.Path("/tmp/race.json"))
    await kernel.start("/tmp")
    request = {"code": "0", "timeout": 20, "max_output_bytes": 10_000}
    await kernel.run(Cell(request))
    await kernel._interrupt()
    time.sleep(1)  # Its reply arrives, and the loop has not looked.
    await kernel.run(cell := Cell(request))
    await kernel.end("ended")
    print(*(event.split()[0].decode() for event in cell.events))

asyncio.run(race())
"""
    script = SCRIPT.decode().replace("module.main(*sys.argv[1:])", race)

    assert await box.output("", argv=["/opt/jupyter/bin/python", "-c", script]) == "value\n"


async def test_an_interrupt_needs_no_kernel_and_is_refused_to_another_tenant(stub):
    async with await create(stub, image=BUSYBOX_IMAGE) as bare:
        await interrupt(bare)
        with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
            await interrupt(Box(Stub(stub.channel, "other"), bare.id))


async def test_cancelling_the_clients_call_interrupts_its_cell(service_and_stub, box):
    async with workcell.SandboxClient(service_and_stub[0].address, token=TOKEN) as client:
        sandbox = await client.connect(box.id)
        call = asyncio.create_task(sandbox.run_code(f"left = 1; open('begun', 'w')\n{FOREVER}"))
        await box.output("until rm begun; do sleep 0.05; done")
        call.cancel()
        await asyncio.wait([call])

        assert (await sandbox.run_code("left", timeout=20)).text == "1"


async def test_a_run_id_runs_once_even_if_the_kernels_are_killed(box):
    code = "open('once', 'a').write('x'); print('a'); 2"
    first = await run(box, code, run_id="once")

    assert await run(box, code, run_id="once") == first
    assert (await run(box, code, run_id="once", offset=1)).events == first.events[1:]
    with refused("ALREADY_EXISTS", "RUN_ID_IN_USE"):
        await run(box, "3", run_id="once")
    await box.stub.Signal(pb.SignalRequest(sandbox_id=box.id, signal=signal.SIGKILL))
    with refused("FAILED_PRECONDITION", "OUTPUT_EXPIRED"):
        await run(box, code, run_id="once")
    assert await box.output("cat once") == "x"


async def test_a_cell_and_its_variables_outlive_the_service(tmp_path):
    variables = {"WORKCELL_SANDBOX_IMAGE": "", "WORKCELL_POOL_SIZE": 0}
    code = "import os\nprint('a', flush=True)\nwhile not os.path.exists('go'): pass\ny = 1; y"
    async with ServiceProcess("sandbox_service", tmp_path, **variables) as service:
        async with service.channel() as channel:
            before = await create(Stub(channel))
            await start(before, code, run_id="r").read()
            await service.kill()
        await service.start()
        async with service.channel() as channel, Box(Stub(channel), before.id) as after:
            await after.output("touch go")
            rest = await run(after, code, run_id="r", offset=1)
            assert (rest.stdout, rest.value, (await run(after, "y")).value) == ("", "1", "1")


async def test_a_stale_epoch_and_another_tenant_are_refused(stub):
    async with await create(stub) as own:
        await own.run("true", epoch=2)
        with refused("FAILED_PRECONDITION", "STALE_EPOCH"):
            await run(own, "1", epoch=1)
        with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
            await run(Box(Stub(stub.channel, "other"), own.id), "1")


@pytest.mark.parametrize("image", [DEBIAN_IMAGE, BUSYBOX_IMAGE])
async def test_an_image_with_no_ipykernel_is_told_the_cure(stub, image):
    async with await create(stub, image=image) as bare:
        with refused("FAILED_PRECONDITION", "NO_KERNEL") as error:
            await run(bare, "1")
    assert "add `ipykernel` to the spec's toolchains" in error.message


async def test_another_kernel_is_chosen_by_its_language_or_name(box):
    folder = "~/.local/share/jupyter/kernels"
    argv = ["/opt/jupyter/bin/python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    good = {"argv": argv, "display_name": "S", "language": "Snake", "env": {"WHICH": "own"}}
    bad = {"argv": ["sh", "-c", "echo no such library >&2"], "display_name": "B"}
    for name, spec in (("good", good), ("bad", bad)):
        write = f"mkdir -p {folder}/{name}; cat >{folder}/{name}/kernel.json"
        await box.output(write, stdin=json.dumps(spec).encode())

    assert (await run(box, "import os; os.environ['WHICH']", language="snake")).value == "'own'"
    with refused("FAILED_PRECONDITION", "KERNEL_FAILED") as broken:
        await run(box, "1", language="bad")
    with refused("FAILED_PRECONDITION", "NO_KERNEL") as missing:
        await run(box, "1", language="cobol")
    assert "no such library" in broken.message and "bad, good" in missing.message


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"context": "../x"}, "BAD_CELL"),
        ({"language": "a/b"}, "BAD_CELL"),
        ({"offset": 1}, "BAD_CELL"),
        ({"max_output_bytes": 17 * MIB}, "BAD_CELL"),
        ({"code": "#" * (MIB + 1)}, "TOO_LARGE"),
        ({"seconds": -1}, "BAD_LIMIT"),
        ({"seconds": 10**6}, "ABOVE_CEILING"),
    ],
)
async def test_a_bad_request_is_refused(box, fields, reason):
    with refused("INVALID_ARGUMENT", reason):
        await run(box, **{"code": "1"} | fields)


async def test_the_kernel_server_runs_nothing_for_a_caller_without_its_key(box):
    await run(box, "1")
    cell = {"code": "open('intruded', 'w')", "language": "python", "context": "default"}
    cell |= {"key": "guess", "id": "", "fingerprint": "", "restart": False, "offset": 0}
    cell |= {"timeout": 5, "max_output_bytes": 100}
    send = f"exec 3<>/dev/tcp/127.0.0.1/{KERNEL_SERVER_PORT}; cat >&3; cat <&3; ls"

    assert "intruded" not in await box.output(send, stdin=f"{json.dumps(cell)}\n".encode())


async def test_a_program_on_the_kernel_servers_port_costs_only_the_call(stub):
    replies = ["b'stdout 99999999\\n'", "b'x' * 9999", "b'value 1\\nx'", "b'refusal 1 1\\nab'"]
    script = (
        f"import socket\nserver = socket.create_server(('', {KERNEL_SERVER_PORT}))\n"
        f"print(flush=True)\nfor reply in [{', '.join(replies)}]:\n"
        "    peer = server.accept()[0]; peer.recv(9999); peer.sendall(b'received\\n' + reply)"
    )
    async with await create(stub) as own:
        await (program := own.exec(argv=["python3", "-c", script])).read()
        for _ in replies:
            with refused("FAILED_PRECONDITION", "KERNEL_FAILED"):
                await run(own, "1")
        assert (await program.read()).exit.code == 0
        assert (await run(own, "1")).value == "1"
