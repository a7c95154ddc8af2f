"""Listing the models and changing the default ones: over gRPC, MCP, the command line, a tool."""

import json
import time

import pytest

from tests.integration.cluster.support import Pause, as_tenant
from tests.integration.frontends.support import STRANGER, examples, open_frontend, typed
from tests.integration.frontends.test_mcp import over_http, use
from tests.integration.model.support import FALLBACK, PRIMARY, SMALL
from tests.integration.tools.support import results
from tests.support import command
from tests.support.services import TOKEN, clean_environment, eventually
from tests.support.stack import DONE, Stack, another_agent, call, refusal
from workcell.agent import v1 as pb
from workcell.testing import ScriptedModel

pytestmark = pytest.mark.slow
SUM = call("math", expression="1 + 1")


@pytest.fixture(scope="module")
async def served(stack, tmp_path_factory):
    """With a model server of its own, whose list and outages no other test sees."""
    variables = {
        "WORKCELL_MODEL_RETRY_SECONDS": 0.001,
        "WORKCELL_MODEL_BREAKER_OPEN_SECONDS": 4,
        "WORKCELL_MODEL_PRICES": "mine=0/0",
    }
    async with ScriptedModel() as model:
        for number in range(300):  # more than there are breakers
            model.add_model(f"vendor/model-{number:03}")
        own = Stack(model, stack.sandbox, stack.agent)
        async with open_frontend(own, tmp_path_factory.mktemp("models"), **variables) as frontend:
            yield frontend
        await own.close()


@pytest.fixture
async def agent(served):
    yield served.stack
    await served.stack.rpc("SetModels", use_settings=True)


async def defaults(agent):
    listed = (await agent.rpc("ListModels")).defaults
    return listed.primary, listed.fallback


async def described(agent, name):
    return (await agent.rpc("ListModels", query=name)).models[0]


async def all_names(agent, **fields):
    names, token = [], ""
    while True:
        page = await agent.rpc("ListModels", page_token=token, **fields)
        names += [model.name for model in page.models]
        if not (token := page.next_page_token):
            return names


def answered_by(task):
    return [turn.model for turn in task.of("model_turn")]


async def test_any_tenant_sees_each_models_price_and_window(agent):
    tenant = as_tenant(agent, "acme")
    names = await all_names(tenant, page_size=70)
    cheap, small, unpriced, free = [
        await described(tenant, name) for name in ("LUNA", SMALL, "unpriced", "mine")
    ]

    assert names[:2] == [PRIMARY, FALLBACK] and names[2:] == sorted(set(names[2:]))
    assert len(names) == 306
    assert (cheap.price.prompt_usd, cheap.price.completion_usd) == (0.1, 0.5)
    assert (small.context_window, small.window_is_assumed) == (16_384, False)
    assert not unpriced.HasField("price") and free.HasField("price") and free.window_is_assumed
    assert "page_token" in (await refusal(agent.rpc("ListModels", page_token="x"))).message


async def test_the_breaker_is_seen_to_open_and_to_close(agent):
    name = "vendor/model-007"

    async def is_due():
        return (await described(agent, name)).breaker == pb.BREAKER_STATE_HALF_OPEN

    agent.model.set_outage(name, 503)
    await agent.run([DONE], model={"primary": name})
    agent.model.set_outage(name, None)
    opened = await described(agent, name)
    await all_names(agent, page_size=500)  # which must not push it out
    await eventually(is_due)
    await agent.run([DONE], model={"primary": name})

    assert opened.breaker == pb.BREAKER_STATE_OPEN
    assert 0 <= time.time() - opened.next_trial_time.ToSeconds() < 60
    assert (await described(agent, name)).breaker == pb.BREAKER_STATE_CLOSED


async def test_the_tool_lists_them_in_read_only_mode_too(agent):
    turns = [call("list_models"), call("list_models", query="unpriced")]
    first, one = await results(agent, *turns, permission_mode=pb.PERMISSION_MODE_READ_ONLY)

    lines = first.output.splitlines()
    assert lines[1] == f"{PRIMARY}: 2 in, 10 out; window 1,000,000 tokens; breaker closed"
    assert len(lines) == 52 and "There are more" in lines[-1]
    assert one.output.splitlines()[1].startswith("scripted/unpriced: price unknown")


async def test_a_change_reaches_running_tasks_but_not_those_that_name_a_model(agent):
    pauses = [Pause(SUM), Pause(SUM)]
    following = agent.start([pauses[0], DONE], tools=["math"])
    naming = agent.start([pauses[1], DONE], tools=["math"], model={"primary": PRIMARY})
    for pause in pauses:
        await pause.asked.wait()
    changed = (await agent.rpc("SetModels", primary=SMALL)).defaults
    for pause in pauses:
        pause.go.set()

    assert (changed.primary, changed.fallback) == (SMALL, FALLBACK) and changed.HasField("set_time")
    assert answered_by(await following.finish()) == [PRIMARY, SMALL]
    assert answered_by(await naming.finish()) == [PRIMARY, PRIMARY]
    assert (await as_tenant(agent, "acme").run([DONE])).of("started")[0].model == SMALL


async def test_the_new_fallback_answers_and_it_can_be_turned_off(agent):
    refused = [{"faults": [{"status": 404, "model": PRIMARY, "times": "always"}], **DONE}]
    await agent.rpc("SetModels", fallback=SMALL)
    rescued = await agent.run(refused)
    await agent.rpc("SetModels", fallback="")

    assert answered_by(rescued) == [SMALL] and await defaults(agent) == (PRIMARY, "")
    assert (await agent.run(refused)).result.error.reason == "MODEL_NOT_FOUND"


async def test_a_cost_limit_does_not_lapse_when_the_new_model_has_no_price(agent):
    turns = [pause := Pause(SUM), SUM, DONE]
    task = agent.start(turns, tools=["math"], budget={"max_cost_usd": 1})
    await pause.asked.wait()
    await agent.rpc("SetModels", primary="scripted/unpriced")
    pause.go.set()

    assert (await task.finish()).result.error.reason == "PRICE_UNKNOWN"
    assert answered_by(task) == [PRIMARY]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"primary": "scripted/smal"}, f"Did you mean '{SMALL}'"),
        ({"primary": SMALL, "fallback": "nobody/nothing"}, "has no model"),
        ({}, "Give a primary"),
        ({"fallback": "", "use_settings": True}, "alone"),
        ({"primary": "~a\0"}, "control character"),
        ({"primary": "~latest "}, "space"),
        ({"primary": "~" * 201}, "limit"),
    ],
)
async def test_a_bad_change_is_refused_whole(agent, fields, cause):
    assert cause in (await refusal(agent.rpc("SetModels", **fields))).message
    assert await defaults(agent) == (PRIMARY, FALLBACK)


async def test_over_mcp_everyone_lists_and_only_the_operator_changes(served, agent):
    async with over_http(served) as operator, over_http(served, STRANGER) as tenant:
        refused = await use(tenant, "set_models", primary=SMALL)
        changed = await use(operator, "set_models", primary=SMALL, fallback="")
        listed = await use(tenant, "list_models", query="small")
        tools = {tool.name: tool for tool in (await tenant.list_tools()).tools}

    assert refused["error"]["reason"] == "OPERATOR_ONLY"
    assert listed["defaults"] == changed["defaults"] and changed["defaults"]["fallback"] == ""
    [model] = listed["models"]
    assert (model["context_window"], model["price"]["completion_usd"]) == (16_384, 10)
    assert model["breaker"] == "BREAKER_STATE_CLOSED"
    assert tools["list_models"].annotations.read_only_hint
    assert not tools["set_models"].annotations.read_only_hint


async def test_so_it_is_over_http(served, agent):
    refused = await served.http.patch("/models", json={"fallback": ""}, headers=STRANGER)
    changed = await served.http.patch("/models", json={"fallback": ""})
    listed = await served.http.get("/models?query=small", headers=STRANGER)

    assert (refused.status_code, changed.json()["defaults"]["fallback"]) == (403, "")
    assert [model["name"] for model in listed.json()["models"]] == [SMALL]


async def test_the_guides_commands(agent):
    [text] = [each for each in examples("guides/models.md", "sh") if "workcell models" in each]
    text = text.replace("workcell models", f"workcell models --server {agent.agent.address}")
    environment = clean_environment(WORKCELL_TOKEN=TOKEN)
    ended = await command.run(*typed(text), env=environment)
    listing = ("models", "list", "small", "--json", "--server", agent.agent.address)
    as_json = await command.run(command.WORKCELL, *listing, env=environment)

    assert ended.code == 0, ended
    [shown] = [each for each in examples("guides/models.md", "text") if "BREAKER" in each]
    assert ended.out.startswith(shown)
    assert ended.out.endswith(f"Primary: {PRIMARY}\nFallback: {FALLBACK}\n")
    assert f"Primary: {FALLBACK}\nFallback: {PRIMARY}\n" in ended.out
    assert json.loads(as_json.out)["name"] == SMALL


async def test_a_change_lasts_until_the_settings_change_and_swapping_keeps_endpoints(
    stack, tmp_path
):
    async with ScriptedModel() as local:
        local.script("Goal", [DONE])
        variables = {
            "WORKCELL_FALLBACK_BASE_URL": local.base_url,
            "WORKCELL_FALLBACK_MODEL": local.add_model("local"),
        }
        async with another_agent(stack, tmp_path, **variables) as agent:
            await agent.rpc("SetModels", primary="local")
            await agent.rpc("SetModels", fallback=PRIMARY)
            await agent.agent.kill()
            await agent.agent.start()
            assert answered_by(await agent.run([DONE])) == ["local"] and len(local.requests) == 1
            local.set_outage("local", 404)
            task = await agent.run([DONE])
            assert answered_by(task) == [PRIMARY] and len(task.requests) == 1
        async with another_agent(stack, tmp_path, WORKCELL_PRIMARY_MODEL=SMALL) as agent:
            assert await defaults(agent) == (SMALL, FALLBACK)
            assert "default_models_reset" in agent.agent.log()


async def test_the_service_starts_even_if_the_chosen_model_has_been_retired(stack, tmp_path):
    async with ScriptedModel() as earlier:
        earlier.add_model("retired")
        async with another_agent(stack, tmp_path, WORKCELL_MODEL_BASE_URL=earlier.base_url) as old:
            await old.rpc("SetModels", primary="retired")
    async with another_agent(stack, tmp_path) as agent:
        assert (await refusal(agent.run([DONE]))).reason == "UNKNOWN_MODEL"
        await agent.rpc("SetModels", use_settings=True)
        assert answered_by(await agent.run([DONE])) == [PRIMARY]
