"""The operator's MCP servers: npm's reference server, and a small one that misbehaves."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from agent_service.settings.mcp_servers import read_servers
from tests.integration.tools.support import results
from tests.support.services import ROOT, TOKEN, eventually
from tests.support.stack import DONE, MODEL_KEY, another_agent, call, refusal, together
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError

pytestmark = pytest.mark.slow

EVERYTHING = ROOT / ".tools/mcp/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
LEDGER = {"command": sys.executable, "args": [str(Path(__file__).with_name("ledger_server.py"))]}
SERVER_KEY = "key-of-the-mcp-server"
# By itself it would listen on every address, and not say which port 0 became.
ON_LOOPBACK = """data:text/javascript,import net from "node:net";
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port) {
  return listen.call(this, +port, "127.0.0.1", () => console.error("port", this.address().port));
};"""


class HttpServer:
    def __init__(self, transport):
        self.transport, self.port = transport, 0

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            *("node", "--import", ON_LOOPBACK, EVERYTHING, self.transport),
            env={"PATH": os.environ["PATH"], "PORT": str(self.port)},
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        await self.process.stderr.readuntil(b"port ")
        self.port = int(await self.process.stderr.readline())
        return self

    async def stop(self):
        self.process.kill()
        await self.process.wait()


@pytest.fixture(scope="module")
async def http():
    assert EVERYTHING.exists(), "Run these with `make test-reach`."
    servers = await asyncio.gather(HttpServer("streamableHttp").start(), HttpServer("sse").start())
    yield servers
    await asyncio.gather(*(server.stop() for server in servers))


def with_servers(stack, folder, servers, **variables):
    (path := folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return another_agent(stack, folder, WORKCELL_MCP_SERVERS_PATH=path, **variables)


@pytest.fixture(scope="module")
async def agent(stack, http, tmp_path_factory):
    servers = {
        "stdio": {
            "command": "node",
            "args": [str(EVERYTHING)],
            "env": {"API_KEY": "${SERVER_KEY}", "REGION": "europe-west"},
            "readOnlyTools": ["get-*"],
        },
        "http": {"type": "http", "url": f"http://127.0.0.1:{http[0].port}/mcp"},
        "sse": {"type": "sse", "url": f"http://127.0.0.1:{http[1].port}/sse"},
        "ledger": LEDGER | {"env": {"API_KEY": SERVER_KEY}},
        "missing": {"command": "./no-such-program"},
    }
    folder = tmp_path_factory.mktemp("mcp")
    async with with_servers(stack, folder, servers, SERVER_KEY=SERVER_KEY) as running:
        yield running


def pay(entry, then=""):
    return call("ledger__ledger_pay", entry=entry, then=then)


def paid(agent):
    ledger = agent.agent.data_dir / "ledger.txt"
    return ledger.read_text().split() if ledger.exists() else []


@pytest.mark.parametrize("server", ["stdio", "http", "sse"])
async def test_a_task_uses_the_tools_that_it_names(agent, server):
    turn = together(
        call(f"{server}__get-sum", a=2, b=3),
        call(f"{server}__get-sum", a="two"),
        call(f"{server}__get-tiny-image"),
        call(f"{server}__echo", message="not offered"),
    )
    task = await agent.run([turn, DONE], tools=[f"{server}__get-*"])

    total, invalid, image, other = task.assert_succeeded().result.trace
    assert "5" in total.output and "nvalid" in invalid.error and "no tool" in other.error
    assert "[image 1]" in image.output and "data:image/png;base64," in task.told
    offered = {each["function"]["name"]: each["function"] for each in task.requests[0]["tools"]}
    assert offered[f"{server}__get-sum"]["parameters"]["required"] == ["a", "b"]


async def test_a_process_gets_its_own_variables_and_none_of_the_services(agent):
    [result] = await results(agent, call("stdio__get-env"))

    seen = json.loads(result.output)
    assert (seen["REGION"], seen["API_KEY"]) == ("europe-west", "[secret]")
    assert set(seen) <= {"REGION", "API_KEY", "HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER"}
    assert TOKEN not in result.output and MODEL_KEY not in result.output


async def test_only_the_operator_can_say_that_a_tool_only_reads(agent):
    reading = {"permission_mode": pb.PERMISSION_MODE_READ_ONLY}
    [total] = await results(agent, call("stdio__get-sum", a=1, b=1), **reading)
    error = await refusal(agent.run([DONE], tools=["http__get-sum"], **reading))
    task = agent.start([pay("unasked")], tools=["ledger__*"], permission_mode="PERMISSION_MODE_ASK")

    assert "2" in total.output and "may write" in error.message
    assert (await task.until("input_needed")).kind == pb.INPUT_KIND_APPROVAL
    assert "unasked" not in paid(agent)


async def test_an_unknown_tool_is_refused_with_the_choices(agent):
    assert "stdio__echo" in (await refusal(agent.run([DONE], tools=["stdio__ecko"]))).message
    assert "stdio__*" in (await refusal(agent.run([DONE], tools=["node__echo"]))).message


async def test_a_server_that_cannot_start_is_a_tool_error(agent):
    [result] = await results(agent, call("missing__anything"))
    error = await refusal(agent.run([DONE], tools=["missing__*"]))

    assert "missing is not available" in result.error and error.reason == "TOOL_UNAVAILABLE"


async def test_a_process_that_dies_is_started_again(agent):
    def kill_it_while_idle(request):
        os.kill(int(request["messages"][-1]["content"]), signal.SIGKILL)
        return pay("third")

    turns = [pay("first", "die"), pay("second"), kill_it_while_idle, DONE]
    died, second, third = (await agent.run(turns, tools=["ledger__*"])).of("tool_result")

    assert "unknown" in died.error and int(second.output) != int(third.output)
    assert paid(agent)[-3:] == ["first", "second", "third"]
    assert "my key is [secret]" in agent.agent.log() and SERVER_KEY not in agent.agent.log()


async def test_an_http_server_that_restarts_is_reconnected(agent, http):
    echo = call("http__echo", message="hello")
    await results(agent, echo)
    await http[0].stop()
    await http[0].start()
    [restarted] = await results(agent, echo)
    await http[0].stop()
    [down] = await results(agent, echo)
    await http[0].start()
    [back] = await results(agent, echo)

    assert "hello" in restarted.output and "not available" in down.error and "hello" in back.output


async def test_a_call_that_a_kill_cuts_short_is_never_repeated(agent):
    task = agent.start([pay("once", "hang"), DONE], tools=["ledger__ledger_pay"])
    await task.until("tool_call")
    await eventually(lambda: "once" in paid(agent))
    await agent.agent.kill()
    await agent.agent.start()
    task.reconnect()
    await task.finish()

    assert "outcome is unknown" in task.assert_succeeded().of("tool_result")[0].error
    assert paid(agent).count("once") == 1


async def test_a_slow_server_is_a_tool_error_and_is_stopped(stack, http, tmp_path):
    servers = {
        "mute": {"command": "sh", "args": ["-c", "echo $$ >>pids; exec sleep 120"]},
        "slow": {"url": f"http://127.0.0.1:{http[0].port}/mcp"},
    }
    async with with_servers(stack, tmp_path, servers, WORKCELL_MCP_TIMEOUT_SECONDS=0.5) as own:
        assert not (tmp_path / "pids").exists()
        slow = call("slow__trigger-long-running-operation", duration=100)
        failed = await results(own, together(call("mute__anything"), slow))

    assert all("no answer within 0.5 s" in result.error for result in failed)
    for pid in (tmp_path / "pids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_the_file_is_read_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCS_TOKEN", "t0ken-for-docs")
    text = """{
      // Another client's keys, comments and trailing commas.
      "globalShortcut": "",
      "mcpServers": {
        "Docs (prod)": {"serverUrl": "https://example.com//,]?apiKey=12345678", /* why */
                        "headers": {"Authorization": "Bearer ${env:DOCS_TOKEN}"},},

        "21st.dev": {"command": "x", "args": ["${UNSET_HERE:-a}", 80], "autoApprove": [],
                     "env": {"PORT": 80, "DEBUG": true}, "cwd": null},
        "old": {"command": "${UNSET_HERE}", "disabled": true},
      },
    }"""
    (path := tmp_path / "mcp.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    servers = read_servers(path)

    assert list(servers) == ["Docs_prod", "mcp_21st_dev"]
    docs, local = servers.values()
    assert docs.url == "https://example.com//,]?apiKey=12345678"
    assert docs.secrets() == ["t0ken-for-docs", "12345678"]
    assert (local.args, local.cwd) == (["a", "80"], tmp_path)
    assert local.environment() == {"PORT": "80", "DEBUG": "true"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1"),
        ("[]", "mcpServers"),
        ('{"mcpServers": {"a": {}}}', "server 'a'.*command or a url"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y"}}}', "args.*list"),
        ('{"mcpServers": {"a": {"command": "${UNSET_HERE}"}}}', "UNSET_HERE, which is not set"),
        ('{"mcpServers": {"a b": {"command": "x"}, "a.b": {"command": "x"}}}', "rename"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "mcp.json").write_text(text)

    with pytest.raises(ConfigurationError, match=cause):
        read_servers(path)
