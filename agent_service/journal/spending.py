"""What a task has spent, and whether it may go on."""

from collections import defaultdict
from collections.abc import Sequence

from agent_service.interruptions import TaskFailedError
from agent_service.model.protocol import Usage
from agent_service.proto_values import duration
from workcell.agent import v1 as pb

DEFAULT_MAX_STEPS = 100
DEFAULT_MAX_COST_USD = 5.0
DEFAULT_MAX_UNPRICED_TOKENS = 5_000_000
DEFAULT_MAX_SECONDS = 3600.0


def usage_to_proto(usage: Usage) -> pb.Usage:
    return pb.Usage(**vars(usage))


def usage_from_proto(usage: pb.Usage) -> Usage:
    cost = usage.cost_usd if usage.HasField("cost_usd") else None
    return Usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens, cost)


def max_seconds(budget: pb.Budget) -> float:
    return budget.max_duration.ToTimedelta().total_seconds() or DEFAULT_MAX_SECONDS


def max_steps(request: pb.RunTaskRequest) -> int:
    ways = max(request.branches, 1) * max(len(request.model.escalation), 1)
    return request.budget.max_steps or DEFAULT_MAX_STEPS * ways


def max_cost_usd(budget: pb.Budget) -> float:
    return budget.max_cost_usd if budget.HasField("max_cost_usd") else DEFAULT_MAX_COST_USD


def budget_of(request: pb.RunTaskRequest) -> pb.Budget:
    """With the defaults filled in, except for that of tokens, which counts only unpriced ones."""
    asked = request.budget
    return pb.Budget(
        max_steps=max_steps(request),
        max_cost_usd=max_cost_usd(asked),
        max_tokens=asked.max_tokens,
        max_duration=duration(max_seconds(asked)),
    )


class Spending:
    def __init__(self) -> None:
        self.steps = 0
        self.turns_under_way = 0
        """Sub-agents and branches ask the model at once, and each such turn counts as a step."""
        self.total = Usage()
        self.by_tool: defaultdict[str, Usage] = defaultdict(Usage)
        self.by_model: defaultdict[str, Usage] = defaultdict(Usage)
        self._known_cost = 0.0
        self._unpriced_tokens = 0

    def add(self, usage: Usage, tools: Sequence[str] = (), model: str = "") -> None:
        self.total += usage
        if model:
            self.by_model[model] += usage
        if usage.cost_usd is None:
            self._unpriced_tokens += usage.prompt_tokens + usage.completion_tokens
        else:
            self._known_cost += usage.cost_usd
        for index, tool in enumerate(tools):
            # Adding the index spreads the remainder, so that the shares add up.
            self.by_tool[tool] += Usage(
                (usage.prompt_tokens + index) // len(tools),
                (usage.completion_tokens + index) // len(tools),
                (usage.cached_tokens + index) // len(tools),
                None if usage.cost_usd is None else usage.cost_usd / len(tools),
            )

    def check(self, request: pb.RunTaskRequest) -> None:
        """Raises unless one more model call is within the budget."""
        budget, steps = request.budget, max_steps(request)
        if self.steps + self.turns_under_way >= steps:
            raise over_budget("max_steps", f"{steps} steps")
        cost = max_cost_usd(budget)
        if self._known_cost >= cost and self._known_cost:
            raise over_budget("max_cost_usd", f"{cost:g} USD")
        if budget.max_tokens:
            if self.total.prompt_tokens + self.total.completion_tokens >= budget.max_tokens:
                raise over_budget("max_tokens", f"{budget.max_tokens:,} tokens")
        elif self._unpriced_tokens >= DEFAULT_MAX_UNPRICED_TOKENS:
            raise over_budget("max_tokens", f"{DEFAULT_MAX_UNPRICED_TOKENS:,} unpriced tokens")


def over_budget(field: str, amount: str) -> TaskFailedError:
    return TaskFailedError(
        field.upper(),
        f"The task used its budget of {amount}. Continue it, or raise budget.{field}.",
    )
