"""`make test-recipes`: the README and the manual's pages, run as they are written.

Only addresses and paths are replaced, by those of what the test has started.
"""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import asynccontextmanager, suppress

import dotenv
import pytest
from google.protobuf.json_format import ParseDict

import workcell
from agent_service.settings import AgentSettings
from tests.integration.docs.support import free_address
from tests.integration.frontends.support import examples, typed
from tests.support import command
from tests.support.folders import write
from tests.support.services import ROOT, TOKEN, clean_environment
from tests.support.stack import DONE, MODEL_KEY, another_agent, bash, call, containers_of, docker
from workcell.agent import v1 as pb
from workcell.testing import ScriptedModel

README = "../README.md"
DEMO = ROOT / "examples/demo"
FIZZBUZZ = "echo 'def test_it(): pass' > test_fizzbuzz.py; touch fizzbuzz.py"

pytestmark = pytest.mark.slow


@pytest.fixture
async def model():
    async with ScriptedModel.from_file(DEMO / "script.json") as scripted:
        scripted.script("Write fizzbuzz.py", [bash(FIZZBUZZ), DONE])
        scripted.script("Add type hints", [DONE])
        yield scripted


@pytest.fixture
async def environment(model, tmp_path):
    data_dir = tmp_path / ".local/share/workcell"
    yield clean_environment(
        WORKCELL_DATA_DIR=data_dir,
        WORKCELL_MODEL_BASE_URL=model.base_url,
        WORKCELL_SANDBOX_IMAGE="",
        WORKCELL_TOOLBOX_IMAGE="",
        WORKCELL_LOG_LEVEL="error",
    )
    if kept := await containers_of(data_dir):
        await docker("rm", "--force", "--volumes", *kept)


async def printed_by(script, **options):
    ended = await command.run(*typed(script), **options)
    assert ended.code == 0, ended
    return ended.out


@asynccontextmanager
async def in_background(script, **options):
    """Gives the address that it listens on."""
    process = await command.start(*typed(script), start_new_session=True, **options)
    try:
        yield (await command.read_until(process.stdout, "\n")).split()[-1]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        await command.finish(process)


def steady(text):
    """Without what differs from run to run, or with the wording of the prompt."""
    text = re.sub(r"<[^>]*>", "", text.replace("&#160;", " "))
    return re.sub(r"Task \S+ on|[\d,]+ tokens, \$[\d.]+|in [\d.]+s", "", text)


async def test_the_readmes_outputs_and_picture_are_those_of_a_run(tmp_path):
    ended = await command.run(sys.executable, ROOT / "scripts/record_readme.py", tmp_path)
    assert ended.code == 0, ended
    for name in ("README.md", "docs/run.svg"):
        recorded, shown = (steady((folder / name).read_text()) for folder in (tmp_path, ROOT))
        assert recorded == shown, "Run `make readme`."


async def test_the_readmes_first_screen(environment, tmp_path):
    make, grpcurl, publish = examples(README, "sh")
    assert publish == examples("guides/pull-requests.md", "sh")[0]  # which test_bot.py runs
    demo = make.replace("make test", "make --dry-run test")
    assert re.search("verified.*pytest", await printed_by(demo, cwd=ROOT, env=environment), re.S)

    serve = examples("operate/deploy.md", "sh")[0].replace("…", MODEL_KEY)
    serve = serve.replace("workcell serve", "workcell serve --listen 127.0.0.1:0")
    async with in_background(serve, env=environment) as address:
        at_home = environment | {"HOME": str(tmp_path)}
        printed = await printed_by(grpcurl.replace("127.0.0.1:50051", address), env=at_home)
    assert '"verified": true' in printed


async def test_the_command_line(environment, tmp_path):
    run, execute, _needs_a_registry, _run_elsewhere = examples("reference/cli.md", "sh")
    project = shutil.copytree(DEMO / "project", tmp_path / "project")
    write(project, {"Makefile": "all:\n\t@echo built\ncheck:\n\t@pytest -q\n"})
    printed = await printed_by(run + execute, cwd=project, env=environment)
    assert re.search("verified.*\n42\nbuilt\n.*2 passed", printed, re.DOTALL)

    for name in ("billing", "search"):
        shutil.copytree(DEMO / "project", tmp_path / name)
    write(tmp_path, {"tasks.jsonl": "".join(examples("reference/cli.md", "json"))})
    [batch] = re.findall("`(workcell batch .*?)`", (ROOT / "docs/reference/cli.md").read_text())
    assert "2 succeeded" in await printed_by(batch, cwd=tmp_path, env=environment)


async def test_the_services_started_apart(environment):
    environment |= {"WORKCELL_TOKEN": TOKEN}
    sandbox, agent = examples("operate/deploy.md", "sh")[1].replace(":50051", ":0").splitlines()
    async with (
        in_background(sandbox.replace(":50052", ":0"), env=environment) as first,
        in_background(agent.replace("127.0.0.1:50052", first), env=environment) as second,
        workcell.Client(second, token=TOKEN) as client,
    ):
        assert "fizzbuzz.py" in (await client.run("Write fizzbuzz.py")).patch.changed_files


async def test_the_engine_script_uses_an_engine_that_answers_and_never_stops_it(tmp_path):
    script = examples("start/install.md", "sh")[1] + "scripts/docker-engine stop; docker version"
    environment = clean_environment(ENGINE_DIR=tmp_path / "engine")
    assert "Server" in await printed_by(script, cwd=ROOT, env=environment)
    assert not (tmp_path / "engine").exists()


async def test_the_scripted_model_from_any_language(environment, tmp_path):
    _, several_scripts = examples("guides/testing.md", "json")
    [shown] = examples("guides/testing.md", "sh")
    typing = shown.replace("127.0.0.1:8900", free_address()).replace("Write hello.txt", "outage")
    folder = write(tmp_path / "project", {"script.json": several_scripts})
    assert "Back" in await printed_by(f"trap 'kill $!' EXIT\n{typing}", cwd=folder, env=environment)


async def test_the_scripted_model_from_python(stack, tmp_path):
    async def run_the_task(model):
        async with another_agent(stack, tmp_path, WORKCELL_MODEL_BASE_URL=model.base_url) as agent:
            await agent.submit(pb.RunTaskRequest(goal="fix the parser")).finish()

    [shown] = examples("guides/testing.md", "python")
    names = {"run_the_task": run_the_task}
    exec(shown.replace("...  #", "await run_the_task(model)  #"), names)
    await names["test_my_backend"]()


async def test_prompts_and_permission_rules(stack, tmp_path):
    review, default = examples("guides/prompts.md", "jinja")
    [request], [rules] = (
        examples("guides/prompts.md", "json"),
        examples("guides/permissions.md", "json"),
    )
    write(tmp_path, {"prompts/review.md": review, "prompts/default.md": default, "rules": rules})
    request = ParseDict(json.loads(request), pb.RunTaskRequest())
    stack.model.script(request.goal, [call("read_file", path=".env"), bash("git push"), DONE])
    async with another_agent(
        stack,
        tmp_path,
        WORKCELL_PROMPTS_DIR=tmp_path / "prompts",
        WORKCELL_PERMISSION_RULES_PATH=tmp_path / "rules",
    ) as agent:
        task = agent.submit(request)
        await task.answer(asked := await task.until("input_needed"), deny="Not yet.")
        await task.finish()

    assert "You review Go code for our team." in task.told and "Follow CONTRIBUTING" in task.told
    assert task.of("tool_call")[0].decision == pb.PERMISSION_ACTION_DENY
    assert "git push" in asked.preview


PROVIDERS = [shown for shown in examples("guides/models.md", "sh") if "_BASE_URL=" in shown]


@pytest.mark.parametrize("shown", PROVIDERS, ids=range(5))
async def test_a_providers_settings(stack, tmp_path, shown):
    async with ScriptedModel(api_key="..." if "API_KEY" in shown else "") as provider:
        write(tmp_path, {"env": re.sub(r"http\S+", provider.base_url, shown)})
        settings = dotenv.dotenv_values(tmp_path / "env")
        assert set(settings) <= set(map(AgentSettings.variable, AgentSettings.model_fields))
        for name in ("qwen3:8b", "gpt-6-luna", "local"):
            provider.add_model(name)
        provider.script("", [{"text": "From the provider."}])
        async with another_agent(stack, tmp_path, **settings) as agent:
            task = await agent.run([{"faults": [400]}])  # so that the usual model can't answer
    assert task.assert_succeeded().result.output == "From the provider."


async def test_the_list_of_mcp_servers(stack, frontend, tmp_path):
    program = (
        f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/tests/integration/tools/ledger_server.py"\n'
    )
    [shown] = [each for each in examples("guides/tools.md", "json") if "mcpServers" in each]
    shown = shown.replace("/opt/tickets", str(tmp_path))
    shown = shown.replace("https://wiki.example.com", frontend.url)
    (write(tmp_path, {"server": program, "mcp.json": shown}) / "server").chmod(0o755)
    variables = {"TICKETS_TOKEN": "token-for-tickets", "WIKI_TOKEN": TOKEN}
    async with another_agent(
        stack, tmp_path, WORKCELL_MCP_SERVERS_PATH=tmp_path / "mcp.json", **variables
    ) as agent:
        turns = [call("wiki__run_command", command="echo $((6 * 7))"), DONE]
        task = await agent.run(turns, tools=["tickets__*", "wiki__*"])

    assert "42" in task.assert_succeeded().result.trace[0].output
    assert "tickets__ledger_pay" in str(task.requests[0]["tools"])
