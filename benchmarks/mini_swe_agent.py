"""Runs one task with mini-swe-agent on Docker. It runs in the peer's own environment."""

import sys

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.litellm_model import LitellmModel

base_url, image, goal = sys.argv[1:]
model = LitellmModel(
    model_name="openai/anthropic/claude-sonnet-5.5",
    model_kwargs={"api_base": base_url, "api_key": "none"},
    cost_tracking="ignore_errors",
)
environment = DockerEnvironment(image=image, run_args=["--rm", "--network", "none"])
agent = DefaultAgent(model, environment, system_template="Work.", instance_template="{{task}}")
try:
    print(agent.run(goal)["exit_status"])
finally:
    environment.cleanup()
