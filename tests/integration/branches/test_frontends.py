"""What MCP and A2A clients see of branches and escalation."""

import pytest
from google.protobuf.json_format import MessageToDict

from tests.integration.branches.support import CHECK, FILES, FIX, GIVE_UP, SOLVES, Gate, propose
from tests.integration.frontends.test_a2a import connect, message, send
from tests.integration.frontends.test_mcp import over_http, use
from tests.support.stack import DONE, call

pytestmark = pytest.mark.slow
CHEAP, STRONG = "openai/gpt-6-luna", "anthropic/claude-sonnet-5.5"
OPTIONS = {
    "workspace": {"text_files": FILES},
    "checks": [CHECK],
    "branches": 2,
    "model": {"escalation": [CHEAP, STRONG]},
}


def goal_for(frontend, *scripts):
    plans = propose(frontend.stack, *scripts)
    return frontend.script([lambda body: GIVE_UP if body["model"] == CHEAP else plans])


async def test_mcp_says_how_each_branch_ended_and_what_each_model_cost(frontend):
    goal, progress = goal_for(frontend, [Gate()(DONE)], SOLVES), []
    async with over_http(frontend) as client:
        task = await use(client, "run_task", progress, goal=goal, options=OPTIONS)

    assert "Branch 2: Verified" in progress
    assert progress[-2:] == [
        "Branch 1: BRANCH_STOPPED: Branch 2 was verified first.",
        "Going on with branch 2",
    ]
    assert [each["chosen"] for each in task["branches"]] == [False, True]
    assert task["usage_by_model"].keys() == {CHEAP, STRONG}


async def test_a2a_says_which_branch_asks_and_what_each_model_cost(frontend):
    client = await connect(frontend)
    goal = goal_for(frontend, [GIVE_UP], [call("lookup"), FIX, DONE])
    options = OPTIONS | {"client_tools": [{"name": "lookup"}]}
    first, *_, asked = await send(client, message(goal, options=options))
    *_, last = await send(client, message("Found.", task_id=first.task.id))

    assert asked.status_update.status.message.parts[0].text.startswith("Branch 2: Run your tool")
    metadata = MessageToDict(last.status_update.metadata)
    assert [each["verified"] for each in metadata["branches"]] == [False, True]
    assert metadata["usageByModel"].keys() == {CHEAP, STRONG}
