"""The tool that lists the service's models."""

from contextlib import aclosing

from agent_service.model.listing import describe_models
from agent_service.model.stack import Models
from agent_service.tools.context import ToolContext
from agent_service.tools.tool import Effect, tool
from workcell.agent import v1 as pb

MAX_LISTED = 50

_BREAKERS = {
    pb.BREAKER_STATE_CLOSED: "closed",
    pb.BREAKER_STATE_OPEN: "open (the model is failing)",
    pb.BREAKER_STATE_HALF_OPEN: "half open (the next call is a trial)",
}


@tool(Effect.READS)
async def list_models(context: ToolContext, query: str = "", *, models: Models) -> str:
    """List this service's language models, with each one's price, context window and circuit
    breaker. Give a query to see only those whose name contains it."""
    lines: list[str] = []
    async with aclosing(describe_models(models, query)) as listing:
        async for model, _ in listing:
            if len(lines) == MAX_LISTED:
                lines.append("There are more. Give a query that narrows the list.")
                break
            lines.append(_line(model))
    heading = (
        f"The service's primary is {models.primary}, and its fallback is "
        f"{models.fallback or 'not set'}. Prices are in USD for a million tokens."
    )
    return "\n".join([heading, *(lines or ["No model's name contains that."])])


def _line(model: pb.Model) -> str:
    price = "price unknown"
    if model.HasField("price"):
        price = f"{model.price.prompt_usd:g} in, {model.price.completion_usd:g} out"
    window = f"{model.context_window:,} tokens" + (" (assumed)" if model.window_is_assumed else "")
    return f"{model.name}: {price}; window {window}; breaker {_BREAKERS[model.breaker]}"
