"""The examples in other languages, each in a make target that installs what it needs."""

import asyncio
import shutil
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from tests.integration.frontends.support import PausedTurn
from tests.support import command
from tests.support.services import ROOT, TOKEN, clean_environment
from tests.support.stack import DONE, bash

BUF = Path(sys.executable).with_name("buf")
BUILD_SECONDS = 280

pytestmark = pytest.mark.slow


async def succeed(*words, cwd, **variables):
    environment = clean_environment(**variables)
    ended = await command.run(*words, cwd=cwd, env=environment, seconds=BUILD_SECONDS)
    assert ended.code == 0, ended.out + ended.err


@asynccontextmanager
async def fragile(address):
    """Gives an address that leads to this one, and a function that cuts its connections."""
    writers = []

    async def copy(reader, writer):
        writers.append(writer)
        with suppress(OSError, RuntimeError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    def cut():
        for writer in writers:
            writer.transport.abort()

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", cut
    finally:
        server.close()
        cut()


async def run_with_a_drop(stack, program, last_call):
    """The connection is cut after the first tool call, and the task goes on meanwhile."""
    paused = PausedTurn(last_call)
    goal = stack.script([bash("echo once | tee -a log"), paused.turn, DONE])
    async with fragile(stack.agent.address) as (address, cut):
        environment = clean_environment(WORKCELL_TOKEN=TOKEN)
        client = await command.start(*program, address, goal, env=environment)
        before = await command.read_until(client.stdout, 'result "once')
        cut()
        paused.released.set()
        ended = await command.finish(client)

    printed = before + ended.out
    numbers = [int(line.split()[0]) for line in printed.splitlines() if line[0].isdigit()]
    assert ended.code == 0, ended
    assert len(numbers) == 4 and numbers == sorted(set(numbers))
    assert "resuming after event" in printed and printed.endswith('"Done."\nchanged ["log"]\n')
    assert len(stack.model.requests_for(goal)) == 3
    return printed


async def test_go_resumes(stack, tmp_path):
    # Debian ships Go's libraries as a GOPATH, so the example is built in one.
    example = tmp_path / "src/workcell"
    shutil.copytree(ROOT / "examples/go", example, ignore=shutil.ignore_patterns("gen"))
    await succeed(BUF, "generate", "--output", example, cwd=ROOT / "examples/go")
    variables = {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:/usr/share/gocode", "CGO_ENABLED": 0}
    await succeed("go", "build", "-o", "client", cwd=example, **variables)

    assert 'result "twice' in await run_with_a_drop(stack, [example / "client"], bash("echo twice"))


async def test_the_top_template_gives_stubs_and_java_compiles(tmp_path):
    await succeed(BUF, "generate", "--output", tmp_path, cwd=ROOT)
    names = "protobuf grpc-api grpc-protobuf grpc-stub guava geronimo-annotation-1.3-spec"
    jars = ":".join(f"/usr/share/java/{name}.jar" for name in names.split())
    await succeed("javac", "-cp", jars, "-d", ".", *tmp_path.rglob("*.java"), cwd=tmp_path)

    assert (tmp_path / "dev/workcell/agent/v1/AgentServiceGrpc.class").exists()
    assert (tmp_path / "gen/go/workcell/gen/sandbox/v1/sandbox_grpc.pb.go").exists()
