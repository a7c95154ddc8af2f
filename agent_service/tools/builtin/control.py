"""The tools with which an agent directs its own work: plans, sub-agents, and giving up."""

from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from agent_service.text import valid_text
from agent_service.tools.context import ToolContext
from agent_service.tools.tool import MAX_SUB_AGENT_DEPTH, Effect, Output, ToolError, tool
from workcell.agent import v1 as pb

MAX_STEPS = 50
MAX_STEP_CHARS = 500
MAX_REASON_CHARS = 4000
MAX_PLAN_CHARS = 4000


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    id: str = Field(min_length=1, max_length=40)
    text: str = Field(min_length=1, max_length=MAX_STEP_CHARS)
    state: Literal["pending", "in_progress", "done", "dropped"] = "pending"
    depends_on: list[str] = Field([], description="Ids of steps that must be done first.")


@tool(Effect.STEERS, takes_prose=True)
async def todo_write(
    context: ToolContext, steps: Annotated[list[Step], Field(max_length=MAX_STEPS)]
) -> str:
    """Write your plan, whole: it replaces the last one. Use it for work of three or more stages,
    and update it as a step starts or ends. The caller sees it, and it stays with you when older
    messages are summarised."""
    _check(steps)
    plan = pb.Plan()
    for step in steps:
        state = pb.PlanStepState.Value(f"PLAN_STEP_STATE_{step.state.upper()}")
        plan.steps.add(id=step.id, text=step.text, state=state, depends_on=step.depends_on)
    await context.emit(pb.Event(plan=plan))
    return f"The plan is saved: {sum(s.state == 'done' for s in steps)} of {len(steps)} steps done."


def _check(steps: list[Step]) -> None:
    states = {step.id: step.state for step in steps}
    if len(states) < len(steps):
        raise ToolError("Two steps have the same id.")
    for step in steps:
        for earlier in step.depends_on:
            if earlier not in states:
                raise ToolError(f"Step {step.id} depends on {earlier}, which is not in the plan.")
            if step.state in ("in_progress", "done") and states[earlier] not in ("done", "dropped"):
                raise ToolError(f"Step {step.id} can't start before step {earlier} is done.")
    try:
        TopologicalSorter({step.id: step.depends_on for step in steps}).prepare()
    except CycleError as error:
        raise ToolError(f"These steps depend on each other: {', '.join(error.args[1])}.") from None


async def _show_proposal(context: ToolContext, plan: str) -> str:
    return plan


@tool(Effect.STEERS, preview=_show_proposal, submits_plan=True, takes_prose=True, max_depth=0)
async def exit_plan(context: ToolContext, plan: Annotated[str, Field(min_length=1)]) -> str:
    """Submit your plan for approval: what you will change, in which files, and how you will verify
    it. Once it is approved you may write and run commands. If it is denied, revise it."""
    return "The plan is approved. Carry it out."


async def _show_proposals(context: ToolContext, plans: list[str]) -> str:
    _check_proposals(plans, context.request.branches)  # before a person is asked to read them
    return "\n\n".join(f"Plan {number}:\n{plan}" for number, plan in enumerate(plans, 1))


@tool(Effect.STEERS, preview=_show_proposals, submits_plan=True, takes_prose=True, max_depth=0)
async def propose_plans(
    context: ToolContext, plans: list[Annotated[str, Field(max_length=MAX_PLAN_CHARS)]]
) -> Output:
    """Propose different ways to reach the goal, the most promising first. Each is then carried out
    in its own copy of the sandbox, all at the same time. Each plan must reach the whole goal by
    itself: say what you take the cause or the design to be, and which files to change."""
    _check_proposals(plans, context.request.branches)
    return Output("The plans are accepted.", plans=tuple(valid_text(p.strip()) for p in plans))


def _check_proposals(plans: list[str], count: int) -> None:
    if len(plans) != count:
        raise ToolError(f"Give exactly {count} plans, and not {len(plans)}.")
    if len({" ".join(plan.casefold().split()) for plan in plans} - {""}) < count:
        raise ToolError("A plan is empty, or the same as another. Each must take a different way.")


@tool(Effect.STEERS, reads_if="read_only", takes_prose=True, max_depth=MAX_SUB_AGENT_DEPTH - 1)
async def task(
    context: ToolContext,
    goal: Annotated[str, Field(min_length=1, description="With all that it needs to know.")],
    read_only: Annotated[
        bool, Field(description="It can only read. Such tasks in one turn run in parallel.")
    ] = False,
    model: Annotated[
        Literal["primary", "cheaper"], Field(description="Choose cheaper for simple searches.")
    ] = "primary",
) -> str:
    """Give a self-contained goal to a sub-agent, and get its answer. It works in your workspace
    and spends your budget, but starts with an empty conversation, which keeps a broad search or a
    long side job out of yours."""
    answer = await context.run_sub_agent(goal, read_only=read_only, cheaper=model == "cheaper")
    return answer or "[no answer]"


@tool(Effect.STEERS, takes_prose=True, max_depth=0)
async def give_up(
    context: ToolContext,
    reason: Annotated[
        str,
        Field(
            min_length=1,
            max_length=MAX_REASON_CHARS,
            description="What you tried, what stands in the way, and what the caller could do.",
        ),
    ],
) -> Output:
    """End the task as failed. Use it when you can't reach the goal honestly: it is impossible or
    contradictory, or it needs something that you lack. The caller gets your reason and your changes
    so far."""
    return Output("The task ends here.", gave_up=reason)
