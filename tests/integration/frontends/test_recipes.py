"""`make test-recipes`: the pages on front ends and telemetry, run as they are written."""

import base64
import json
import re
import sys

import pytest

from tests.integration.frontends.support import examples, typed
from tests.integration.telemetry.support import Collector, Receiver
from tests.support import command
from tests.support.services import ROOT, TOKEN, clean_environment, eventually
from tests.support.stack import DONE, bash, call, containers_of, docker
from workcell import Client
from workcell.testing import ScriptedModel

SCRIPTS = {
    "Fix add()": [call("edit_file", path="calc.py", old_string="a - b", new_string="a + b"), DONE],
    "Write hello.txt": [bash("echo hello >hello.txt"), DONE],
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def follow(tmp_path_factory):
    """Runs a page's blocks in one language as one program, and gives what it prints."""
    home = tmp_path_factory.mktemp("home")
    data_dir = home / ".local/share/workcell"

    async def run(page, language, *program):
        text = "".join(examples(page, language))
        text = text.replace("127.0.0.1:50051", grpc).replace("127.0.0.1:8080", http)
        (folder := tmp_path_factory.mktemp("work") / "project").mkdir()
        (folder / "calc.py").write_text("def add(a, b):\n    return a - b\n")
        variables = {"HOME": str(home), "WORKCELL_TOKEN": (data_dir / "token").read_text()}
        ended = await command.run(*program, text, cwd=folder.parent, env=environment | variables)
        assert ended.code == 0, ended
        return ended.out, (folder / "calc.py").read_text()

    async with ScriptedModel() as model:
        for goal, turns in SCRIPTS.items():
            model.script(goal, turns)
        environment = clean_environment(
            WORKCELL_DATA_DIR=data_dir,
            WORKCELL_MODEL_BASE_URL=model.base_url,
            WORKCELL_LOG_LEVEL="error",
            NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1",
        )
        addresses = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
        serve = await command.start(command.WORKCELL, "serve", *addresses, env=environment)
        try:
            grpc = (await command.read_until(serve.stdout, "\n")).split()[-1]
            http = (await command.read_until(serve.stdout, "\n")).strip().rpartition("/")[2]
            yield run
        finally:
            serve.terminate()
            await command.finish(serve)
            if left := await containers_of(data_dir):
                await docker("rm", "--force", "--volumes", *left)


SHELL = ("sh", "bash", "-euo", "pipefail", "-c")


async def test_curl(follow):
    printed, calc = await follow("guides/http.md", *SHELL)

    assert '"status": "error"' not in printed and '"status":"error"' not in printed
    for expected in ("+    return a + b", "event: finished", "+hello", '"stdout_text": "42\\n"'):
        assert expected in printed
    assert "a + b" in calc and "apple\npear\n" in printed


async def test_a_browsers_websocket(follow):
    printed, _ = await follow("guides/http.md", "js", "node", "--experimental-websocket", "-e")

    assert printed.split()[0] == "started" and printed.split()[-1] == "finished"


async def test_grpcurl(follow):
    printed, calc = await follow("guides/other-languages.md", *SHELL)

    assert "rpc RunTask" in printed and '"finished"' in printed and "SERVING" in printed
    assert "a + b" in calc


async def test_grpcurl_on_the_sandbox_alone(tmp_path):
    serving, calling, *_ = examples("guides/sandbox.md", "sh")
    data_dir = tmp_path / ".local/share/workcell"
    environment = clean_environment(WORKCELL_DATA_DIR=data_dir, no_proxy="127.0.0.1")
    script = f"exec {serving.replace(':50052', ':0')}"
    serve = await command.start(*typed(script), env=environment)
    try:
        address = (await command.read_until(serve.stdout, "\n")).split()[-1]
        script = calling.replace("127.0.0.1:50052", address)
        ended = await command.run(*typed(script), env=environment | {"HOME": str(tmp_path)})
    finally:
        serve.terminate()
        await command.finish(serve)

    assert ended.code == 0, ended
    assert base64.b64encode(b"hello\n").decode() in ended.out and "EXIT_REASON_EXITED" in ended.out
    assert not await containers_of(data_dir)


async def test_the_mcp_and_a2a_clients(follow):
    printed, _ = await follow("guides/mcp-and-a2a.md", "python", sys.executable, "-c")

    assert printed.split()[:3] == ["42", "answer", "patch"]


async def test_traces_and_the_webhook(tmp_path):
    page, secret = "operate/observability.md", tmp_path / "secret"
    async with (
        ScriptedModel() as model,
        Collector().running() as collector,
        Receiver(secret.read_text).running() as receiver,
    ):
        model.script("Write hello.txt", SCRIPTS["Write hello.txt"])
        hook = receiver.variables["WORKCELL_WEBHOOK_URL"]
        traces, webhook = examples(page, "sh")
        script = f'{webhook}printf %s "$WORKCELL_WEBHOOK_SECRET" >secret\n{traces}'
        for shown, ours in {
            "workcell serve": "workcell serve --listen 127.0.0.1:0",
            "http://127.0.0.1:4317": collector.variables("grpc")["OTEL_EXPORTER_OTLP_ENDPOINT"],
            "https://backend.example.com/hooks/workcell": hook,
        }.items():
            assert shown in script
            script = script.replace(shown, ours)
        environment = clean_environment(
            WORKCELL_DATA_DIR=tmp_path,
            WORKCELL_TOKEN=TOKEN,
            WORKCELL_MODEL_BASE_URL=model.base_url,
            WORKCELL_LOG_LEVEL="error",
            no_proxy="127.0.0.1",
        )
        serve = await command.start(*typed(script), cwd=tmp_path, env=environment)
        try:
            address = (await command.read_until(serve.stdout, "\n")).split()[-1]
            async with Client(address, token=TOKEN, plaintext=True) as client:
                await client.run("Write hello.txt", labels={"ticket": "7"})
            await eventually(lambda: len(receiver.taken) == 3)
        finally:
            serve.terminate()
            await command.finish(serve)
            if left := await containers_of(tmp_path):
                await docker("rm", "--force", "--volumes", *left)

    drawn = re.findall(r"[└├]─ (\S+ ?\S*)", (ROOT / "docs" / page).read_text())
    assert len(drawn) == 5 and set(map(str.strip, drawn)) <= {s.name for s in collector.spans}
    shown = json.loads(examples(page, "json")[-1])
    (sent,) = [each for each in receiver.taken.values() if each["type"] == shown["type"]]
    assert has_fields(sent, shown)


def has_fields(sent, shown):
    if not isinstance(shown, dict):
        return type(sent) is type(shown)
    return all(has_fields(sent[name], value) for name, value in shown.items())
