"""Events reach the webhook, signed and at least once."""

import os

import pytest

from agent_service.settings import AgentSettings
from tests.integration.telemetry.support import SECRET
from tests.integration.tenants.support import sql
from tests.support import command
from tests.support.services import ROOT, clean_environment, eventually
from tests.support.stack import DONE, MODEL_KEY, another_agent, call
from workcell._tenant_limits import TENANT_HEADER
from workcell.errors import ConfigurationError

TWO_TURNS = [call("math", expression="1 + 1"), {"text": "Done, hunter2-secret."}]


def ids_of(task, *kinds):
    return {f"{task.id}-{e.sequence}" for e in task.events if e.WhichOneof("kind") in kinds}


async def test_the_chosen_kinds_arrive_through_errors_a_hang_and_a_kill(stack, receiver, tmp_path):
    kinds = ("started", "model_turn", "finished")
    variables = {"WORKCELL_WEBHOOK_EVENTS": ",".join(kinds), "WORKCELL_WEBHOOK_TIMEOUT_SECONDS": 2}
    async with another_agent(stack, tmp_path, **receiver.variables | variables) as agent:
        agent.metadata = (*agent.metadata, (TENANT_HEADER, "acme"))
        receiver.status = 302
        fields = {"secrets": ["hunter2-secret"], "labels": {"ticket": "7", "key": "hunter2-secret"}}
        first = await agent.run(TWO_TURNS, tools=["math"], **fields)
        await eventually(lambda: set(receiver.tries) == ids_of(first, *kinds))

        receiver.answering.clear()
        second = (await agent.run(TWO_TURNS, tools=["math"])).assert_succeeded()
        await eventually(lambda: set(receiver.tries) - ids_of(first, *kinds))
        await agent.rpc("DeleteTask", task_id=first.id)
        await agent.agent.kill()
        assert not receiver.taken

        receiver.status = 200
        receiver.answering.set()
        await agent.agent.start()
        await eventually(lambda: not sql(agent.agent, "SELECT id FROM outbox"))

    assert receiver.taken.keys() == ids_of(first, *kinds) | ids_of(second, *kinds)
    last = receiver.taken[f"{first.id}-{first.sequence}"]
    assert (last["type"], last["data"]["tenant"]) == ("task.finished", "acme")
    for message_id in ids_of(first, *kinds):
        assert receiver.taken[message_id]["data"]["labels"] == {"ticket": "7", "key": "[secret]"}
    assert last["timestamp"] == first.events[-1].time.ToJsonString()
    assert last["data"]["event"]["finished"]["result"]["output"] == "Done, [secret]."
    assert "webhook_event_failed" in (log := agent.agent.log())
    assert "in-the-url" not in log and SECRET not in log


async def test_the_backlog_and_the_tries_are_bounded(stack, receiver, tmp_path):
    bounds = {"WORKCELL_WEBHOOK_BACKLOG": 2, "WORKCELL_WEBHOOK_ATTEMPTS": 2}
    bounds["WORKCELL_WEBHOOK_TIMEOUT_SECONDS"] = 200
    async with another_agent(stack, tmp_path, **receiver.variables | bounds) as agent:
        receiver.status = 500
        receiver.answering.clear()
        tasks = [await agent.run([DONE]) for _ in range(5)]  # a hung receiver holds up no task
        receiver.answering.set()
        await eventually(lambda: not sql(agent.agent, "SELECT id FROM outbox"))

    tries = [receiver.tries.count(*ids_of(task, "finished")) for task in tasks]
    assert max(tries[:3]) <= 1 and tries[3:] == [2, 2]
    assert "webhook_events_dropped" in (log := agent.agent.log())
    assert log.count("webhook_event_dropped") == 2


async def test_a_job_publishes_its_end_before_its_services_go(stack, receiver):
    model = {"WORKCELL_MODEL_BASE_URL": stack.model.base_url, "OPENROUTER_API_KEY": MODEL_KEY}
    code = f"import workcell; workcell.Agent().run({stack.script([DONE])!r})"
    python = command.WORKCELL.with_name("python")
    environment = clean_environment(**receiver.variables | model)
    ended = await command.run(python, "-c", code, env=environment, cwd=ROOT)

    assert [payload["type"] for payload in receiver.taken.values()] == ["task.finished"], ended


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"SECRET": ""}, "needs WORKCELL_WEBHOOK_SECRET"),
        ({"SECRET": "whsec_c2hvcnQ="}, "at least 24 bytes"),
        ({"SECRET": "not base64 at all, though it is long enough"}, "in base64"),
        ({"URL": "example.com/hook"}, "http or https"),
        ({"EVENTS": "finished, text_delta"}, "'text_delta' is not one of started"),
    ],
)
def test_a_mistake_in_the_settings_is_named(monkeypatch, variables, cause):
    monkeypatch.setenv("WORKCELL_ENV_FILE", os.devnull)
    for name, value in ({"URL": "https://example.com/hook", "SECRET": SECRET} | variables).items():
        monkeypatch.setenv(f"WORKCELL_WEBHOOK_{name}", value)
    with pytest.raises(ConfigurationError, match=cause):
        AgentSettings.load()
