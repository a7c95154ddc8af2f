"""Tasks through llama.cpp's server and a tiny model: `make test-real-model`.

They check the protocol against a server that we didn't write, not the model's skill.
"""

import asyncio
import re

import httpx
import pytest

from tests.integration.model.support import PRIMARY
from tests.support.services import ROOT, eventually
from tests.support.stack import another_agent, bash
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow
FOLDER = ROOT / ".tools/real-model"
WINDOW = 2048


@pytest.fixture(scope="module")
async def llama_url(tmp_path_factory):
    log = tmp_path_factory.mktemp("llama") / "server.log"
    with log.open("wb") as output:
        server = await asyncio.create_subprocess_exec(
            *(FOLDER / "llama/bin/llama-server", "--model", FOLDER / "model.gguf", "--jinja"),
            *("--alias", "smol", "--host", "127.0.0.1", "--port", "0"),
            *("--ctx-size", str(WINDOW), "--parallel", "1", "--threads", "1"),
            stdout=output,
            stderr=output,
        )
    try:
        found = await eventually(lambda: re.search(r"listening on (http\S+)", log.read_text()))
        async with httpx.AsyncClient(base_url=found[1]) as client:

            async def is_loaded():
                return (await client.get("/health")).is_success

            await eventually(is_loaded)
        yield f"{found[1]}/v1"
    finally:
        server.terminate()
        await server.wait()


@pytest.fixture(scope="module")
async def agent(stack, llama_url, tmp_path_factory):
    """Its primary is the scripted model, and its fallback is the real one."""
    folder = tmp_path_factory.mktemp("agent")
    (folder / "default.md").write_text("You run commands.")
    async with another_agent(
        stack,
        folder,
        WORKCELL_FALLBACK_BASE_URL=llama_url,
        WORKCELL_FALLBACK_MODEL="smol",
        WORKCELL_PROMPTS_DIR=folder,
    ) as agent:
        yield agent


async def run(agent, goal, primary="smol", steps=6, **fields):
    model = {"primary": primary, "temperature": 0, "max_tokens": 100}
    request = pb.RunTaskRequest(goal=goal, model=model, budget={"max_steps": steps}, **fields)
    return await agent.submit(request).finish()


async def test_streamed_text(agent):
    task = await run(agent, "What is the capital of France?", no_default_tools=True)

    deltas = [delta.text for delta in task.assert_succeeded().of("text_delta")]
    assert len(deltas) > 1 and "".join(deltas) == task.result.output
    assert task.result.usage.completion_tokens > 1 and not task.result.usage.HasField("cost_usd")


async def test_a_tool_call_runs_in_the_sandbox_and_its_result_is_accepted(agent):
    task = await run(agent, "Run: echo hello", tools=["bash"])

    first = task.assert_succeeded().result.trace[0]
    assert (first.input["command"], first.output.strip()) == ("echo hello", "hello")
    assert task.of("model_turn")[-1].usage.cached_tokens > 0 and not task.of("model_retry")


async def test_a_goal_that_overflows_gets_the_servers_own_error(agent):
    error = (await run(agent, "one two " * WINDOW, no_default_tools=True)).result.error
    assert error.reason == "CONTEXT_OVERFLOW" and f"({WINDOW} tokens)" in error.message


async def test_a_failover_to_it_in_mid_task(agent):
    agent.model.script("Run: echo zebra", [bash("echo zebra"), {"faults": [404]}])
    task = await run(agent, "Run: echo zebra", PRIMARY, tools=["bash"])

    assert [turn.model for turn in task.assert_succeeded().of("model_turn")] == [PRIMARY, "smol"]
    assert "zebra" in task.result.output


async def test_a_failover_that_overflows_it_is_compacted(agent):
    def fail_from_now_on(body):
        agent.model.set_outage(PRIMARY, 404)
        return bash("echo done")

    # Each digit is a token to this model, so that the estimates are far too low.
    agent.model.script("Count", [bash("seq 10000 10500"), fail_from_now_on])
    try:
        task = await run(agent, "Count", PRIMARY, steps=2, tools=["bash"])
    finally:
        agent.model.set_outage(PRIMARY, None)

    assert task.of("compacted")[0].summary
    assert "smol" in [turn.model for turn in task.of("model_turn")], task.result.error
