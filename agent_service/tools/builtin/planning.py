"""The tools for plans."""

from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from agent_service.journal.metadata import EventMetadata
from agent_service.tools.tool import Effect, ToolContext, ToolError, tool
from workcell.agent import v1 as pb

MAX_STEPS = 50
MAX_STEP_CHARS = 500


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    id: str = Field(min_length=1, max_length=40)
    text: str = Field(min_length=1, max_length=MAX_STEP_CHARS)
    state: Literal["pending", "in_progress", "done", "dropped"] = "pending"
    depends_on: list[str] = Field([], description="Ids of steps that must be done first.")


@tool(Effect.STEERS)
async def todo_write(
    use: ToolContext, steps: Annotated[list[Step], Field(max_length=MAX_STEPS)]
) -> str:
    """Write your plan, whole: it replaces the last one. Use it for work of three or more stages,
    and update it as a step starts or ends. The caller sees it, and it stays with you when older
    messages are summarised."""
    _check(steps)
    plan = pb.Plan()
    for step in steps:
        state = pb.PlanStepState.Value(f"PLAN_STEP_STATE_{step.state.upper()}")
        plan.steps.add(id=step.id, text=step.text, state=state, depends_on=step.depends_on)
    await use.append(pb.Event(plan=plan), EventMetadata(key=use.key))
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


async def _show_proposal(use: ToolContext, plan: str) -> str:
    return plan


@tool(Effect.STEERS, preview=_show_proposal)
async def exit_plan(use: ToolContext, plan: Annotated[str, Field(min_length=1)]) -> str:
    """Submit your plan for approval: what you will change, in which files, and how you will verify
    it. Once it is approved you may write and run commands. If it is denied, revise it."""
    return "The plan is approved. Carry it out."
