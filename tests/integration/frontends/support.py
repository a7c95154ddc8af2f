"""An agent service's HTTP port, and what the tests of several front ends need."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import httpx

from tests.support.command import WORKCELL
from tests.support.services import AUTH, ROOT, WAIT_SECONDS, eventually
from tests.support.stack import DONE, another_agent, call

ORIGIN = "https://app.example.com"
HEADERS = dict(AUTH)
STRANGER = HEADERS | {"workcell-tenant": "stranger"}
FILES = {"calc.py": "def add(a, b):\n    return a - b  # naïve\n"}
FIXED = {"calc.py": "def add(a, b):\n    return a + b  # naïve\n".encode()}
FIX = [call("edit_file", path="calc.py", old_string="a - b", new_string="a + b"), DONE]
UNITTEST = "python3 -m unittest"
TESTS = {
    "test_calc.py": "import unittest, calc\nclass T(unittest.TestCase):\n"
    "    def test_add(self): self.assertEqual(calc.add(2, 3), 5)\n"
}
FIX_AND_TEST = [call("write_file", path="test_more.py", content=TESTS["test_calc.py"]), *FIX]
LOOKUP = {"client_tools": [{"name": "lookup"}]}
ASKS = [call("lookup", key=7), DONE]
LIMITS = {
    "*": {"requests_per_second": 1000},
    "hasty": {"requests_per_second": 0.001},
    "paced": {"requests_per_second": 2},
    "watchful": {"open_calls": 1},
    "wordy": {"request_bytes": 500_000},
    "busy": {"running_tasks": 2},
    "hoarder": {"stored_bytes": 1_500_000},
    "talker": {"stored_bytes": 100_000},
    "spender": {"daily_usd": 1},
    "quitter": {"daily_usd": 0.001},
    "unpriced": {"daily_unpriced_tokens": 1000},
}
VARIABLES = {
    "WORKCELL_HTTP_ORIGINS": ORIGIN,
    "WORKCELL_HTTP_KEEPALIVE_SECONDS": 0.2,
    "WORKCELL_GRPC_KEEPALIVE_SECONDS": 0.2,
    "WORKCELL_TENANT_LIMITS": json.dumps(LIMITS),
    "WORKCELL_MAX_UPLOAD_BYTES": 35_000_000,
}


class Frontend:
    def __init__(self, stack, http):
        self.stack, self.agent, self.script, self.http = stack, stack.agent, stack.script, http
        self.url = ""

    async def read_url(self):
        line = (await self.agent.process.stdout.readline()).decode()
        assert line.startswith("http on "), self.agent.log()
        self.url = self.http.base_url = line.split()[-1]
        self.agent.arguments += ("--http", self.url.partition("//")[2])  # for a restart

    async def start(self, turns, **fields):
        reply = await self.http.post("/tasks", json={"goal": self.script(turns), **fields})
        assert reply.status_code == 202, reply.text
        return reply.headers["location"]

    async def task_with(self, path, field):
        async def described():
            task = (await self.http.get(path)).json()["task"]
            return task if task.get(field) else None

        return await eventually(described)


@asynccontextmanager
async def open_frontend(stack, data_dir, **variables):
    async with (
        another_agent(stack, data_dir, "--http", "127.0.0.1:0", **variables) as other,
        httpx.AsyncClient(headers=HEADERS, timeout=WAIT_SECONDS, trust_env=False) as http,
    ):
        frontend = Frontend(other, http)
        await frontend.read_url()
        yield frontend


class PausedTurn:
    """A model's turn that comes only when the test lets it."""

    def __init__(self, turn=DONE):
        self.asked, self.released, self._turn = asyncio.Event(), asyncio.Event(), turn

    async def turn(self, _request):
        self.asked.set()
        await self.released.wait()
        return self._turn


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def typed(script):
    """The command that runs a page's shell example, with `workcell` in reach."""
    script = re.sub(r"^workcell serve", r"exec \g<0>", script, flags=re.M)  # to take our signal
    return ("bash", "-euo", "pipefail", "-c", f'PATH="{WORKCELL.parent}:$PATH"\n{script}')


def server_sent(text):
    """Each event's fields, with its data parsed."""
    blocks = [block for block in text.split("\n\n") if block and not block.startswith(":")]
    events = [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]
    return [event | {"data": json.loads(event["data"])} for event in events]
