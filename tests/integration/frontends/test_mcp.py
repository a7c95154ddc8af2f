"""The MCP server, through the official client."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.integration.frontends.support import (
    FILES,
    FIX,
    FIX_AND_TEST,
    FIXED,
    HEADERS,
    STRANGER,
    TESTS,
    UNITTEST,
    PausedTurn,
    examples,
)
from tests.support import command
from tests.support.command import WORKCELL
from tests.support.services import TOKEN, WAIT_SECONDS, clean_environment, eventually
from tests.support.stack import DONE, apply_patch, bash


@asynccontextmanager
async def over_http(frontend, headers=HEADERS, **options):
    async with (
        httpx2.AsyncClient(headers=headers, timeout=WAIT_SECONDS, trust_env=False) as http,
        Client(
            streamable_http_client(f"{frontend.url}/mcp", http_client=http), **options
        ) as client,
    ):
        yield client


def over_stdio(command, args, **variables):
    program, environment = str(WORKCELL.with_name(command)), clean_environment(**variables)
    return Client(StdioServerParameters(command=program, args=args, env=environment))


async def use(client, tool, progress=None, **arguments):
    async def note(_count, _total, line):
        progress.append(line)

    reply = await client.call_tool(
        tool, arguments, progress_callback=None if progress is None else note
    )
    assert reply.is_error == (reply.structured_content.get("status") in ("error", "failed"))
    return reply.structured_content


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_task_reports_progress_and_returns_its_patch(frontend, mode, tmp_path):
    progress = []
    async with over_http(frontend, mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        task = await use(client, "run_task", progress, goal=frontend.script(FIX), files=FILES)

    assert tools["run_task"].input_schema["required"] == ["goal"]
    assert (task["status"], task["output"]) == ("succeeded", "Done.")
    assert progress[:2] == [f"Started {task['task_id']}", "edit_file calc.py"]
    assert await apply_patch(task["patch"]["diff_text"].encode(), FILES, tmp_path) == FIXED


async def test_a_command_runs_in_a_sandbox_under_its_limits(frontend):
    progress = []
    async with over_http(frontend) as client:
        script = "cat a -; ls /sys/class/net >&2; exit 3"
        ran = await use(
            client, "run_command", progress, command=script, files={"a": "é"}, stdin="!"
        )
        slow = await use(client, "run_command", command="yes", timeout_seconds=0.3)

    assert (ran["stdout"], ran["exit_code"], ran["reason"]) == ("é!", 3, "exited")
    assert "eth0" not in ran["stderr"] and "lo" in ran["stderr"] and progress[0].startswith("é")
    assert slow["reason"] == "timeout" and slow["dropped_bytes"] and len(slow["stdout"]) < 70_000


async def test_a_large_patch_is_read_in_pieces(frontend):
    goal, pieces = frontend.script([bash("seq -f 'é %g' 70000 >big"), DONE]), [{"next_offset": 0}]
    async with over_http(frontend) as client:
        task = await use(client, "run_task", goal=goal)
        while (offset := pieces[-1].get("next_offset")) is not None:
            pieces.append(await use(client, "read_patch", task_id=task["task_id"], offset=offset))

    whole = await frontend.http.get(f"/tasks/{task['task_id']}/patch")
    assert "diff_text" not in task["patch"] and len(whole.content) > 600_000
    assert "".join(piece["diff_text"] for piece in pieces[1:]) == whole.text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_hanging_up_ends_a_command(frontend, mode):
    progress, audit = [], frontend.agent.data_dir / "audit/agent_service.jsonl"
    async with over_http(frontend, HEADERS | {"workcell-tenant": mode}, mode=mode) as client:
        script = "echo begun; sleep 600"
        calling = asyncio.create_task(
            use(client, "run_command", progress, command=script, timeout_seconds=600)
        )
        await eventually(lambda: progress)
        calling.cancel()

    assert await eventually(
        lambda: re.search(f'"{mode}".*RunCommand.*CANCELLED', audit.read_text())
    )


async def test_a_caller_is_its_tenant(frontend):
    task_id = (await frontend.start([DONE])).rpartition("/")[2]
    async with over_http(frontend, STRANGER) as client:
        task = await use(client, "get_task", task_id=task_id)
        ran = await use(client, "run_command", command="true", image="workcell-test/busybox")

    assert (task["error"]["code"], ran["error"]["code"]) == ("NOT_FOUND", "PERMISSION_DENIED")


async def test_a_task_is_left_running_then_answered_then_cancelled(frontend):
    paused = PausedTurn(bash("echo 1 >one"))
    goal = frontend.script([paused.turn, bash("echo 2 >two"), DONE])
    async with over_http(frontend) as client:
        options = {"permission_mode": "ask"}
        task = await use(client, "run_task", goal=goal, options=options, wait_seconds=0)
        assert task["status"] in ("queued", "running") and "get_task" in task["note"]
        paused.released.set()
        named = {"task_id": task["task_id"]}
        (first,) = (await use(client, "get_task", **named))["pending_inputs"]
        task = await use(client, "answer_task", **named, call_id=first["call_id"], approve=True)
        assert [needed["preview"] for needed in task["pending_inputs"]] == ["echo 2 >two"]
        task = await use(client, "cancel_task", **named)

    assert (task["status"], task["patch"]["changed_files"]) == ("cancelled", ["one"])


async def test_bad_arguments_are_errors_that_a_model_can_read(frontend):
    async with over_http(frontend) as client:
        misspelt = await use(client, "run_task", goal="Test it.", check=["make"])
        empty = await use(client, "run_task", goal=" ")

    assert misspelt["error"]["message"].startswith("check: ")
    assert empty["error"]["reason"] == "EMPTY_GOAL"


@pytest.mark.parametrize("path", ["/mcp", "/mcp/"])
@pytest.mark.parametrize("version", ["2025-06-18", "2026-07-28"])
async def test_half_a_character_is_the_callers_fault(frontend, path, version):
    request = json.dumps({"jsonrpc": "2.0", "id": "\ud800", "method": "ping"})
    headers = {
        "accept": "application/json, text/event-stream",
        "content-type": "application/json",
        "mcp-protocol-version": version,
    }

    assert (await frontend.http.post(path, content=request, headers=headers)).status_code == 400


async def test_stdio_starts_the_services_and_works_on_a_folder(stack, tmp_path):
    (tmp_path / "calc.py").write_text(FILES["calc.py"])
    progress = []
    (shown,) = examples("guides/mcp-and-a2a.md", "json")
    entry = json.loads(shown.replace("/path/to/project", str(tmp_path)))["mcpServers"]["workcell"]
    async with over_stdio(**entry, WORKCELL_MODEL_BASE_URL=stack.model.base_url) as client:
        task = await use(client, "run_task", progress, goal=stack.script(FIX))
        ran = await use(client, "run_command", command="echo hi")

    assert "edit_file calc.py" in progress and ran["stdout"] == "hi\n"
    assert (tmp_path / "calc.py").read_text() == FILES["calc.py"]
    assert await apply_patch(task["patch"]["diff_text"].encode(), FILES, tmp_path) == FIXED


async def test_stdio_uses_a_server_and_stops_a_task_whose_call_is_cancelled(frontend):
    paused, started = PausedTurn(), asyncio.Queue()

    async def note(_count, _total, line):
        started.put_nowait(line.split()[-1])

    words = ["mcp", "--server", frontend.agent.address]
    async with over_stdio("workcell", words, WORKCELL_TOKEN=TOKEN) as client:
        arguments = {"goal": frontend.script([paused.turn])}
        calling = asyncio.create_task(client.call_tool("run_task", arguments, None, note))
        path = f"/tasks/{await started.get()}"
        calling.cancel()

        assert (await frontend.task_with(path, "result"))["status"] == "TASK_STATUS_CANCELLED"
    paused.released.set()


async def test_a_signal_stops_stdio_and_its_task_while_the_input_is_open(frontend):
    paused = PausedTurn()
    words = (WORKCELL, "mcp", "--server", frontend.agent.address)
    server = await command.start(*words, env=clean_environment(WORKCELL_TOKEN=TOKEN))

    async def ask(method, until, **params):
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        server.stdin.write(f"{json.dumps(request)}\n".encode())
        await command.read_until(server.stdout, until)

    client = {"name": "test", "version": "1"}
    await ask("initialize", "\n", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
    server.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
    call = {"name": "run_task", "arguments": {"goal": frontend.script([paused.turn])}}
    await ask("tools/call", "Started ", **call, _meta={"progressToken": 1})
    task_id = (await command.read_until(server.stdout, '"')).rstrip('"')
    server.terminate()

    await asyncio.wait_for(server.wait(), WAIT_SECONDS)
    task = await frontend.task_with(f"/tasks/{task_id}", "result")
    assert task["status"] == "TASK_STATUS_CANCELLED"
    paused.released.set()


async def test_a_result_says_what_the_tests_did_and_why_it_is_unverified(frontend):
    judged = {"files": FILES | TESTS, "checks": [UNITTEST]}
    async with over_http(frontend) as client:
        fixed = await use(client, "run_task", goal=frontend.script(FIX_AND_TEST), **judged)
        idle = await use(client, "run_task", goal=frontend.script([DONE]), checks=["true"])

    assert (fixed["verified"], fixed["changed_tests"]) == (True, ["test_more.py"])
    (check,) = fixed["checks"]
    assert check["tests"]["fixed"] == check["original_tests"]["fixed"] != []
    assert "after" not in check
    assert "Nothing changed" in idle["unverified_reason"]
