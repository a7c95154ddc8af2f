"""The Start pages, followed from top to bottom in one shell. Only addresses and paths change."""

import os
import re
import signal
from contextlib import suppress

import pytest

from tests.integration.docs.support import (
    DOCS,
    assert_shown,
    code_blocks,
    free_address,
    readers_environment,
    replaced,
)
from tests.integration.frontends.support import typed
from tests.support import command
from tests.support.services import ROOT, TOKEN
from tests.support.stack import containers_of, docker

# A reader goes on after a command fails, and waits for a server to say that it is listening.
PRELUDE = """
set +e
exec 2>&1
trap 'echo "exit $?: $BASH_COMMAND"' ERR
listening() { until grep -qs 'listening on' "$1"; do sleep 0.1; done; }
"""


def as_script(page):
    file_names = iter(re.findall(r"save\s+this\s+as\s+`(.*?)`", page.read_text()))
    script = PRELUDE
    for number, (language, text) in enumerate(code_blocks(page)):
        if language == "sh":
            script += text.replace(" &\n", f" >{number}.out &\nlistening {number}.out\n")
        elif language == "python":
            script += f"cat >{next(file_names)} <<'END'\n{text}END\n"
    return script + "wait\n"


def failures(printed):
    return re.findall(r"^exit \d+: (.*)", printed, re.M)


@pytest.fixture
async def environment(tmp_path):
    yield readers_environment(tmp_path / "data")
    if left := await containers_of(tmp_path / "data"):
        await docker("rm", "--force", "--volumes", *left)


@pytest.fixture
def follow(environment, tmp_path):
    """Gives what a page's commands print, having compared that with what the page shows."""

    async def run(name, more=None):
        page, service = DOCS / "start" / name, free_address()
        ours = {
            "/tmp/": f"{tmp_path}/",
            "127.0.0.1:8900": free_address(),
            "127.0.0.1:50051": service,
            "127.0.0.1:50052": service,
            "workcell serve": f"workcell serve --listen {service} --sandbox-listen 127.0.0.1:0",
            "tasks list": f"tasks list --server {service}",
            **(more or {}),
        }
        (tmp_path / "examples").symlink_to(ROOT / "examples")
        shell = await command.start(
            *typed(replaced(as_script(page), ours)),
            cwd=tmp_path,
            env=environment,
            start_new_session=True,
        )
        try:
            printed = (await command.finish(shell)).out
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
        shown = "".join(text for language, text in code_blocks(page) if language == "text")
        assert_shown(replaced(shown, ours), printed)
        return printed

    return run


async def test_install(environment):
    """The page's first commands are make's, which test_recipes.py in packaging/ runs."""
    (_, doctor), (_, shown) = code_blocks(DOCS / "start/install.md")[-2:]
    ended = await command.run(*typed(doctor), env=environment)
    assert_shown(re.sub(r"/home/you.*|(?<=git version ).*", "", shown), ended.out)


async def test_first_task(follow, tmp_path):
    printed = await follow("first-task.md")

    assert failures(printed) == []
    assert "divmod" in (tmp_path / "bill/bill.py").read_text()
    assert re.search(r"Verified: True\ndiff --git.*\ntask_\w+ +succeeded", printed, re.S)


async def test_first_sandbox(follow, stack):
    """The five `exec` commands use the shared service, which saves starting one for each."""
    shared = f"WORKCELL_TOKEN={TOKEN} workcell exec --server {stack.sandbox.address}"
    printed = await follow("first-sandbox.md", {"workcell exec": shared})

    assert [each.split(" -- ")[1] for each in failures(printed)] == ["touch /etc/hello", "sleep 60"]
    assert_shown("42\nbill.py\napple", printed)
