"""A real task on OpenRouter, for a few cents: `make test-live`."""

import os

import pytest

from agent_service.settings import AgentSettings
from tests.support.stack import another_agent, workspace
from workcell.agent import v1 as pb

pytestmark = pytest.mark.live
FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": "from calc import add\n\nassert add(2, 3) == 5\n",
}


@pytest.mark.parametrize("role", ["primary", "fallback"])
async def test_each_default_model_repairs_a_failing_test(stack, tmp_path, role):
    key = os.environ.get("OPENROUTER_API_KEY")
    assert key, "Set OPENROUTER_API_KEY to run the live tests."
    request = pb.RunTaskRequest(
        goal="test_calc.py fails. Fix the bug that it shows.",
        workspace=workspace(FILES),
        checks=["python3 test_calc.py"],
        model={"primary": AgentSettings.model_fields[f"{role}_model"].default, "fallback": ""},
        budget={"max_cost_usd": 0.5, "max_steps": 15},
    )
    variables = {"OPENROUTER_API_KEY": key, "WORKCELL_MODEL_BASE_URL": ""}
    async with another_agent(stack, tmp_path, **variables) as agent:
        result = (await agent.submit(request).finish()).assert_succeeded().result
    assert result.verified and result.patch.changed_files == ["calc.py"]
    assert result.usage.cost_usd > 0
