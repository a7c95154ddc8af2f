"""The commands in docs/guides/pull-requests.md, with a stand-in for GitHub."""

import json
import sys
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.integration.docs.support import DOCS, code_blocks, replaced
from tests.integration.frontends.support import typed
from tests.integration.projects import forge
from tests.support import command
from tests.support.services import ROOT, TOKEN, clean_environment
from tests.support.stack import DONE, bash

BLOCKS = code_blocks(DOCS / "guides/pull-requests.md")
PROJECT = r"""echo 'CENTS = 10' >bill.py; echo 'import unittest, bill
class T(unittest.TestCase):
    def test_cents(self): self.assertEqual(bill.CENTS, 100)' >test_bill.py"""
FIX = [bash("echo 'CENTS = 100' >bill.py"), DONE]
pytestmark = pytest.mark.slow


class GitHub(forge.Handler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        if self.headers["Authorization"] != f"Bearer {forge.WRITER}":
            return self.reply(401)
        if self.command == "POST":
            server.pulls.append(json.loads(self.body()) | {"html_url": "/acme/bills/pull/8"})
            return self.reply(201, json.dumps(server.pulls[-1]).encode())
        heads = parse_qs(url.query).get("head", [])
        answers = {
            "": {"clone_url": server.url, "default_branch": "main", "owner": {"login": "acme"}},
            "/issues/7": {"title": "A dollar has ten cents", "body": None},
            "/pulls": [pull for pull in server.pulls if f"acme:{pull['head']}" in heads],
        }
        answer = answers[url.path.removeprefix("/repos/acme/bills")]
        return self.reply(200, json.dumps(answer).encode())

    do_POST = do_GET


@pytest.fixture
def repository(tmp_path):
    with forge.serving_git(tmp_path) as make:
        yield make(PROJECT)


@pytest.fixture
def github(repository):
    with ThreadingHTTPServer(("127.0.0.1", 0), GitHub) as server:
        server.url, server.pulls = repository.url, []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def type_in(stack, repository, github, tmp_path):
    environment = clean_environment(
        WORKCELL_DATA_DIR=tmp_path,
        WORKCELL_TOKEN=TOKEN,
        GITHUB_TOKEN=forge.WRITER,
        GITHUB_API_URL=f"http://127.0.0.1:{github.server_port}",
        no_proxy="127.0.0.1",
    )
    ours = {
        "https://github.com/acme/bills": repository.url,
        "python -m": "python3 -m",
        "python examples": f"{sys.executable} examples",
    }

    async def run(line):
        line = f"{replaced(line, ours).strip()} --server {stack.agent.address}"
        ended = await command.run(*typed(line), cwd=ROOT, env=environment)
        assert ended.code == 0, ended
        return ended.out

    return run


async def test_the_opening_example(stack, repository, type_in):
    await type_in(BLOCKS[0][1].replace("Fix the failing test", stack.script(FIX)))

    assert repository.git("show", "fix/rounding:bill.py") == "CENTS = 100"


async def test_the_bot_opens_one_pull_request_and_keeps_it_up(stack, repository, github, type_in):
    opening, comment, update = BLOCKS[-1][1].splitlines()
    branch = "workcell/issue-7"
    stack.model.script("A dollar has ten cents", FIX)
    stack.model.script("Explain the rounding", [bash("echo '# In a dollar.' >>bill.py"), DONE])
    stack.model.script("Bring your work up to date", [DONE])

    assert await type_in(opening) == await type_in(opening) == "/acme/bills/pull/8\n"
    assert repository.pushes == 1
    repository.commit("echo a >hers", branch)
    await type_in(comment)
    main = repository.commit("echo a >later")
    await type_in(update)

    assert [(pull["head"], pull["base"]) for pull in github.pulls] == [(branch, "main")]
    assert repository.parents(branch)[1] == main
    assert repository.git("diff", "--name-only", "main", branch).split() == ["bill.py", "hers"]
    assert repository.git("show", f"{branch}:bill.py") == "CENTS = 100\n# In a dollar."
