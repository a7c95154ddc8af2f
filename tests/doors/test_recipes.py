"""`make test-recipes`: the doors' pages, run as they are written against `workcell serve`."""

import re
import sys

import pytest

from tests.support import command
from tests.support.services import ROOT, clean_environment
from tests.support.stack import DONE, bash, call, containers_of, docker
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
        blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        text = "".join(blocks).replace("127.0.0.1:50051", grpc).replace("127.0.0.1:8080", http)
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
    printed, calc = await follow("docs/http.md", *SHELL)

    assert '"status": "error"' not in printed and '"status":"error"' not in printed
    for expected in ("+    return a + b", "event: finished", "+hello", '"stdout_text": "42\\n"'):
        assert expected in printed
    assert "a + b" in calc


async def test_a_browsers_websocket(follow):
    printed, _ = await follow("docs/http.md", "js", "node", "--experimental-websocket", "-e")

    assert printed.split()[0] == "started" and printed.split()[-1] == "finished"


async def test_grpcurl(follow):
    printed, calc = await follow("docs/other-languages.md", *SHELL)

    assert "rpc RunTask" in printed and '"finished"' in printed and "SERVING" in printed
    assert "a + b" in calc


async def test_the_mcp_and_a2a_clients(follow):
    printed, _ = await follow("docs/mcp-and-a2a.md", "python", sys.executable, "-c")

    assert printed.split()[:3] == ["42", "answer", "patch"]
