"""A task's last log line says how it ended."""

import json

from tests.support.services import eventually
from tests.support.stack import DONE, call


async def test_a_failure_does_not_look_like_a_success(stack):
    turns = [call("math", expression="1 + 1"), DONE]
    tasks = [await stack.run(turns, tools=["math"], budget={"max_steps": n}) for n in (1, 9)]

    def lines():
        logged = [json.loads(line) for line in stack.agent.log().splitlines() if "task_fin" in line]
        return [line for task in tasks for line in logged if line["task_id"] == task.id]

    await eventually(lambda: len(lines()) == 2)
    assert [(line["level"], line["status"], line["reason"]) for line in lines()] == [
        ("warning", "failed", "MAX_STEPS"),
        ("info", "succeeded", ""),
    ]
    assert [line["cost_usd"] for line in lines()] == [t.result.usage.cost_usd for t in tasks]
