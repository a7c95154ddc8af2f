"""The example that each guide opens with. Only addresses and paths are replaced."""

import json
import sys
from types import SimpleNamespace

import pytest

import workcell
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
from tests.support.folders import write
from tests.support.services import ROOT
from tests.support.stack import DONE, bash, call, containers_of, docker
from tests.support.web import serving
from workcell.testing import ScriptedModel

GUIDES = {page.stem: code_blocks(page) for page in (DOCS / "guides").glob("*.md")}
DEMO_SCRIPT = json.loads((ROOT / "examples/demo/script.json").read_text())


def repeat_what_is_recalled(request):
    return {"text": f"Recalled: {'make ship' in json.dumps(request['messages'])}"}


SCRIPTS = {
    "Write hello.txt": [bash("echo hello >hello.txt"), DONE],
    "Read config.py": [call("read_file", path="config.py"), DONE],
    "Remember that": [call("remember", text="We deploy with make ship."), DONE],
    "How do we deploy?": [repeat_what_is_recalled],
    "Review the parser": [DONE],
    "Find out why the bills": [call("propose_plans", plans=["Share the rest.", "Round up."])],
    "Share the rest.": [DEMO_SCRIPT[2], DONE],
    "Round up.": [{"delay_seconds": 600}],
}
PRINTS = {
    "tasks": "Step 1: bash\nStep 3: edit_file\n['bill.py']",
    "verification": GUIDES["verification"][1][1],
    "projects": GUIDES["projects"][1][1],
    "setup-cache": GUIDES["setup-cache"][1][1],
    "permissions": "Approving: echo hello >hello.txt\n['hello.txt']",
    "secrets": GUIDES["secrets"][1][1],
    "branches": "1 verified Share the rest.\n2 BRANCH_STOPPED Round up.\nopenai/gpt-6-luna 0.",
    "memory": "Recalled: True\nWe deploy with make ship.",
    "models": "openai/gpt-6-luna 0.\nopenai/gpt-6-luna 0.",
}
# These need fixtures or programs, such as grpcurl, that the tests in these files have.
RUN_ELSEWHERE = {
    "data-analysis": "sdk/test_guides.py",
    "typescript": "sdk/test_guides.py",
    "python": "packaging/test_examples.py",
    "pull-requests": "projects/test_bot.py",
    "tools": "tools/test_own_tool.py",
    "mcp-and-a2a": "frontends/test_mcp.py",
    "browsers": "sandbox_frontends/test_browser.py",
    "http": "frontends/test_recipes.py",
    "sandbox": "frontends/test_recipes.py",
    "inspect": "inspect/test_evals.py",
    "checkpoints": "checkpoints/test_guide.py",
    "code": "code/test_guide.py",
    "console": "console/test_demo.py",
    "console-tasks": "console/test_steering.py",
    "previews": "previews/test_guide.py",
    "images": "projects/test_installs.py",
    "other-languages": "frontends/test_recipes.py",
}


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    """One `workcell serve` for all the guides."""
    home = tmp_path_factory.mktemp("home")
    data_dir = home / "data"
    write(home, {"prompts/review.md": GUIDES["prompts"][0][1]})
    async with ScriptedModel.from_file(ROOT / "examples/demo/script.json") as model:
        for goal, turns in SCRIPTS.items():
            model.script(goal, turns)
        environment = readers_environment(
            data_dir,
            WORKCELL_MODEL_BASE_URL=model.base_url,
            WORKCELL_PROMPTS_DIR=home / "prompts",
            WORKCELL_EGRESS_PRIVATE_ADDRESSES="127.0.0.1",
            WORKCELL_LOG_LEVEL="error",
        )
        serve = await command.start(
            command.WORKCELL, "serve", "--listen", "127.0.0.1:0", env=environment
        )
        try:
            grpc = (await command.read_until(serve.stdout, "\n")).split()[-1]
            yield SimpleNamespace(
                model=model,
                address=grpc,
                token=(data_dir / "token").read_text().strip(),
                environment=environment,
                ours={
                    "127.0.0.1:50051": grpc,
                    "workcell run": f"workcell run --server {grpc}",
                    "workcell exec": f"workcell exec --server {grpc}",
                },
            )
        finally:
            serve.terminate()
            await command.finish(serve)
            if left := await containers_of(data_dir):
                await docker("rm", "--force", "--volumes", *left)


async def printed_by(served, language, text):
    text = replaced(text, served.ours)
    program = typed(text) if language == "sh" else (sys.executable, "-c", text)
    ended = await command.run(*program, cwd=ROOT, env=served.environment)
    assert ended.code == 0, ended
    return ended.out


def test_no_guides_opening_example_is_left_out():
    below = {"network", "prompts", "testing"}
    assert set(GUIDES) == {*PRINTS, *below, *RUN_ELSEWHERE}
    for guide, tests in RUN_ELSEWHERE.items():
        assert f"guides/{guide}.md" in (ROOT / "tests/integration" / tests).read_text()


@pytest.mark.parametrize("guide", PRINTS)
async def test_a_guides_opening_example(served, guide):
    assert_shown(PRINTS[guide], await printed_by(served, *GUIDES[guide][0]))


async def test_network(served, tmp_path):
    language, text = GUIDES["network"][0]
    with serving(write(tmp_path, {"index.html": "Example Domain"})) as site:
        ours = {
            "https://example.com": f"http://127.0.0.1:{site.server_port}",
            # Or 127.0.0.1 is the sandbox's own loopback.
            "--allow-host example.com": "--allow-host 127.0.0.1 -e no_proxy= -e NO_PROXY=",
        }
        assert await printed_by(served, language, replaced(text, ours)) == "Example Domain"


async def test_prompts(served):
    request = json.loads(GUIDES["prompts"][1][1])
    async with workcell.Client(served.address, token=served.token) as client:
        await client.run(**request)

    [sent] = served.model.requests_for(request["goal"])
    assert "You review Go code for our team." in json.dumps(sent["messages"][0])


async def test_testing(tmp_path):
    (_, script), (_, text) = GUIDES["testing"][:2]
    text = "trap 'kill $!' EXIT\n" + text.replace("127.0.0.1:8900", free_address())
    ended = await command.run(
        *typed(text),
        cwd=write(tmp_path / "project", {"script.json": script}),
        env=readers_environment(tmp_path / "data"),
    )
    assert ended.code == 0, ended
    assert_shown("I wrote hello.txt.\n+hello", ended.out)
