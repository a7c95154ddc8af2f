"""`workcell sandboxes`, also on a real terminal."""

import argparse
import asyncio
import fcntl
import json
import os
import signal
import socket
import struct
import termios
from contextlib import asynccontextmanager

import pytest

from tests.integration.frontends.support import examples, typed
from tests.integration.sandbox_frontends.support import bearer, id_of, output
from tests.integration.sandbox_frontends.test_mcp import PNG
from tests.support import command
from tests.support.folders import write
from tests.support.services import TOKEN, clean_environment, eventually
from workcell_cli import sandbox_access

pytestmark = pytest.mark.slow


@pytest.fixture
def options(tmp_path):
    variables = {"WORKCELL_TOKEN": TOKEN, "WORKCELL_DATA_DIR": tmp_path / "data"}
    return {"env": clean_environment(**variables), "cwd": tmp_path}


@pytest.fixture
def line(frontend):
    server = ("--server", frontend.agent.address)
    return lambda action, *rest: (command.WORKCELL, "sandboxes", action, *server, *rest)


@pytest.fixture
def sandboxes(line, options):
    return lambda *arguments, **more: command.run(*line(*arguments), **options, **more)


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        self.shown = b""
        self.resize(24, 80)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read(self):
        self.shown += os.read(self.master, 65536)

    async def type(self, keys, until=""):
        os.write(self.master, keys.encode())
        await eventually(lambda: until.encode() in self.shown)


@pytest.fixture
def shell(line, options):
    @asynccontextmanager
    async def opened(*arguments):
        terminal, loop = Terminal(), asyncio.get_running_loop()
        settings = termios.tcgetattr(terminal.slave)
        process = await command.start(
            *line("shell", *arguments),
            **dict.fromkeys(("stdin", "stdout", "stderr"), terminal.slave) | options,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        loop.add_reader(terminal.master, terminal.read)
        try:
            await terminal.type("", until="$ ")
            yield terminal, process
            assert termios.tcgetattr(terminal.slave) == settings
        finally:
            if process.returncode is None:
                process.kill()
            loop.remove_reader(terminal.master)
            os.close(terminal.master)
            os.close(terminal.slave)

    return opened


async def test_the_manuals_example(frontend, options, tmp_path):
    write(tmp_path, {"project/a.txt": "1\n2\n"})
    (text,) = [each for each in examples("reference/cli.md", "sh") if "sandboxes" in each]
    served = (
        f'workcell() {{ command workcell $1 $2 --server {frontend.agent.address} "${{@:3}}"; }}'
    )
    ended = await command.run(*typed(f"{served}\n{text}"), **options)

    assert [each.split()[-1] for each in ended.out.splitlines()] == ["paused", "running", "deleted"]
    assert (tmp_path / "lines.txt").read_text() == "2 a.txt\n"


async def test_lists_checkpoints_and_removal(sandboxes, tmp_path):
    write(tmp_path, {"project/a.txt": "a", "project/.env": "private"})
    made = await sandboxes("create", "-C", "project", "--label", "k=v", "--memory", "256M")
    first = made.out.strip()
    checkpoint = (await sandboxes("checkpoint", first)).out.strip()
    fork = (await sandboxes("create", "--from", checkpoint)).out.strip()

    heading, row = (await sandboxes("list", "--label", "k=v")).out.splitlines()
    assert heading.startswith("ID ") and row.split()[:2] == [first, "running"]
    shown = json.loads((await sandboxes("show", fork)).out)
    assert shown["spec"]["limits"]["memoryBytes"] == str(256 * 1024**2)
    assert (await sandboxes("exec", fork, "--", "ls", "-A")).out == "a.txt\n"
    assert checkpoint in (await sandboxes("checkpoints")).out
    assert (await sandboxes("rm-checkpoint", checkpoint)).code == 0
    removed = await sandboxes("rm", first, "none", fork)
    assert (removed.code, removed.out.count("deleted")) == (1, 2) and "none" in removed.err


async def test_a_commands_input_output_and_code_are_its_own(sandboxes, box):
    data = bytes(range(256)) * 10_000
    ended = await sandboxes("exec", id_of(box), "-e", "A=7", "--", "cat; exit $A", stdin=data)
    assert (ended.code, ended.output == data) == (7, True)
    assert (await sandboxes("exec", id_of(box), "echo", "plain")).out == "plain\n"


async def test_an_interrupt_kills_the_command(line, options, http, box):
    script = "echo $$ >pid; echo go; exec sleep 600"
    process = await command.start(*line("exec", id_of(box), "--", script), **options)
    await command.read_until(process.stdout, "go")
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 130
    await eventually(lambda: output(http, box, "kill -0 $(cat pid) || echo gone"))


async def test_an_interrupt_stops_the_cell_and_keeps_its_variables(line, options, sandboxes, box):
    cell = "kept = 3; print('go', flush=True)\nwhile True: pass"
    process = await command.start(*line("code", id_of(box), cell), **options)
    await command.read_until(process.stdout, "go")
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 130
    assert (await sandboxes("code", id_of(box), "kept", "--timeout", "20")).out == "3\n"


async def test_a_cell_prints_its_value_and_saves_its_images(sandboxes, box, tmp_path):
    cell = f"x = 6; display({{'image/png': {PNG!r}}}, raw=True); x * 7"
    ended = await sandboxes("code", id_of(box), "-", "--images", "plots", stdin=cell.encode())
    failed = await sandboxes("code", id_of(box), "x / 0")

    assert ended.out == "42\n" and (tmp_path / "plots/image-1.png").read_bytes()[1:4] == b"PNG"
    assert failed.code == 1 and "ZeroDivisionError" in failed.err


async def test_a_folder_comes_back_as_it_went(sandboxes, http, box, tmp_path):
    project = write(tmp_path / "project", {"bin/run": "#!/bin/sh\n", "é f": "x", ".env": "y"})
    (project / "bin/run").chmod(0o755)
    (project / "empty").mkdir()
    (project / "python").symlink_to("/usr/bin/python3")

    for source, target in [
        ("project", "{}:renamed"),
        ("project/bin/run", "{}:/tmp/tools/"),
        ("{}:renamed/.", "back"),
        ("{}:/tmp/tools/run", "."),
    ]:
        ended = await sandboxes("cp", source.format(id_of(box)), target.format(id_of(box)))
        assert (ended.code, ended.err) == (0, "")

    compared = await command.run("diff", "-r", "--no-dereference", project, tmp_path / "back")
    assert compared.code == 0, compared
    assert os.access(tmp_path / "back/bin/run", os.X_OK) and os.access(tmp_path / "run", os.X_OK)
    await sandboxes("cp", "-", f"{id_of(box)}:piped", stdin=b"\xff\x00")
    assert (await sandboxes("cp", f"{id_of(box)}:piped", "-")).output == b"\xff\x00"


async def test_a_link_that_one_copy_brought_does_not_lead_the_next(sandboxes, http, box, tmp_path):
    private = write(tmp_path / "private", {"key": "mine"})
    links = f"mkdir d; ln -s {private}/key d/file; ln -s {private} d/folder; echo theirs >key"
    await output(http, box, links)
    await sandboxes("cp", f"{id_of(box)}:d", "out")

    for target in ("out/file", "out/folder"):
        ended = await sandboxes("cp", f"{id_of(box)}:key", target)
        assert ended.code and "is a link" in ended.err
    assert (private / "key").read_text() == "mine"
    assert (await sandboxes("cp", f"{id_of(box)}:key", "out/folder/")).code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("cp", "a", "b"), "exactly one side"),
        (("cp", "missing", "{}:"), "missing"),
        (("cp", "{}:missing", "."), "missing does not exist"),
        (("shell", "{}"), "needs a terminal"),
    ],
)
async def test_a_mistake_is_named(sandboxes, box, arguments, cause):
    ended = await sandboxes(*(each.format(id_of(box)) for each in arguments))
    assert ended.code == 2 and cause in ended.err and "Traceback" not in ended.err


async def test_a_scoped_token_is_printed(frontend, options, http, box):
    arguments = ("--sandbox", id_of(box), "--read-only", "--server", frontend.agent.address)
    token = (await command.run(command.WORKCELL, "token", "scoped", *arguments, **options)).out
    assert (await http.get(box, headers=bearer(token.strip()))).status_code == 200
    assert (await http.put(f"{box}/file?path=a", headers=bearer(token.strip()))).status_code == 403


async def test_a_shell_is_a_real_terminal_that_outlasts_a_restart(frontend, shell, box):
    async with shell(id_of(box)) as (terminal, process):
        await terminal.type("stty size\r", until="24 80")
        terminal.resize(40, 100)
        await terminal.type("until stty size | grep 100; do sleep 0.1; done\r", until="40 100")
        await terminal.type("sh -c 'echo $((6 * 7))go; exec sleep 600'\r", until="42go")
        await terminal.type("\x03", until="^C")
        await terminal.type("echo status=$?\r", until="status=130")
        drawing = r"printf '\e]52;c;aGk=\a\e[21t\e[31m%s\n' red"
        await terminal.type(f"{drawing}; kept=5\r", until="\x1b[31mred")
        await frontend.stack.sandbox.stop()
        await frontend.stack.sandbox.start()
        await terminal.type("exit $kept\r")

        assert await process.wait() == 5
        assert b"\x1b]" not in terminal.shown and b"\x1b[21t" not in terminal.shown
        assert terminal.shown.count(b"42go") == 1


async def test_a_shell_keeps_its_hosts_across_a_restart(frontend, shell, box, site):
    """The gate refuses loopback either way, but says so only of a host that is allowed."""
    ask = f"curl -s -m 20 --noproxy '' -x $http_proxy http://127.0.0.1:{site}"
    async with shell(id_of(box), "--allow-host", "127.0.0.1") as (terminal, process):
        await frontend.stack.sandbox.stop()
        await frontend.stack.sandbox.start()
        await terminal.type("echo back$((1 + 1))\r", until="back2")
        await terminal.type(f"{ask}; exit\r")
        await process.wait()
        await terminal.type("", until="exit")
        assert b"is not allowed" in terminal.shown and b"allowed_hosts" not in terminal.shown


async def test_an_open_shell_keeps_its_sandbox_and_leaving_hangs_it_up(shell, sandboxes, http):
    sandbox_id = (await sandboxes("create", "--ttl", "6")).out.strip()
    box = f"/sandboxes/{sandbox_id}"
    async with shell(sandbox_id) as (terminal, process):
        await terminal.type("echo $$ >pid; sleep 8; echo still$((1 + 1))\r", until="still2")
        await terminal.type("~.")
        assert await process.wait() == 130
    await eventually(lambda: output(http, box, "kill -0 $(cat pid) || echo gone"))
    await http.delete(box)


async def test_the_default_server_is_the_agent_unless_only_the_sandbox_service_runs(
    frontend, monkeypatch
):
    monkeypatch.setenv("WORKCELL_TOKEN", TOKEN)
    monkeypatch.setattr(sandbox_access, "DEFAULT_SANDBOX_ADDRESS", frontend.stack.sandbox.address)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for agent, expected in [
            (frontend.agent.address, frontend.agent),
            (f"127.0.0.1:{silent.getsockname()[1]}", frontend.stack.sandbox),
        ]:
            monkeypatch.setattr(sandbox_access, "DEFAULT_AGENT_ADDRESS", agent)
            options = argparse.Namespace(server=None, plaintext=False)
            async with sandbox_access.sandbox_client(options) as client:
                assert client.address == expected.address


async def test_the_agent_gets_its_own_token_where_the_services_have_two(sandboxes, options):
    options["env"]["WORKCELL_SANDBOX_TOKEN"] = "only-for-the-sandbox-service"
    assert (await sandboxes("list")).code == 0
