"""The tools with which an MCP client sees the models, and the operator changes the default ones."""

from pydantic import Field

from agent_service.frontends.json_format import Json, from_json, to_json
from agent_service.frontends.mcp.tools import Report, ServedTool
from agent_service.frontends.rpc import RpcClient
from workcell.agent import v1 as pb


class ListModels(ServedTool):
    """List the models that a task can name, with each one's price in USD for a million tokens,
    its context window and its circuit breaker, which is open while the model is failing. The
    default models come first."""

    query: str | None = Field(None, description="Only models whose name contains this.")
    page_token: str | None = Field(None, description="The next_page_token of the page before.")

    async def run(self, calls: RpcClient, report: Report) -> Json:
        request = from_json(pb.ListModelsRequest, self.model_dump())
        return dict(to_json(await calls.call("ListModels", request)))


class SetModels(ServedTool):
    """Change the service's default models, for every tenant and for running tasks too. It needs
    the operator's token, so use it only when your user asks for that. For one task, give run_task
    {"model": {"primary": NAME}} in `options` instead."""

    primary: str | None = Field(None, description="The model to ask first.")
    fallback: str | None = Field(None, description="The one to ask if that fails; empty for none.")
    use_settings: bool | None = Field(None, description="Go back to the models in the settings.")

    async def run(self, calls: RpcClient, report: Report) -> Json:
        request = from_json(pb.SetModelsRequest, self.model_dump())
        return dict(to_json(await calls.call("SetModels", request)))


MODEL_TOOLS: dict[str, type[ServedTool]] = {"list_models": ListModels, "set_models": SetModels}
