"""Whether a step costs the agent service more CPU late in a task than early in it."""

import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.agent import UNLIMITED, Figures, services
from benchmarks.measure import Figure, ms
from tests.support.stack import DONE, Stack, Task, bash, call
from workcell.agent import v1 as pb

RUNS, TARGET = 3, 1.2
EARLY_WAIT, LATE_WAIT, WAITS, WAITS_A_TURN = 15, 190, 20, 4
EARLY_STEP, LATE_STEP, CYCLES = 20, 2000, 4
SMALL_MODEL = "scripted/small"

Costs = tuple[float, float]
"""The CPU seconds of an early step, and of a late one."""


def _cpu_seconds(stack: Stack) -> float:
    """Of all the agent service's threads."""
    clock = ~stack.agent.process.pid << 3 | 2  # as Linux's clock_getcpuclockid gives it
    return time.clock_gettime(clock)


async def _waiting_steps(stack: Stack) -> Costs:
    """A young task and an old one take turns, so that the machine's drift falls on both."""

    async def cost_of_steps(task: Task, steps: int) -> float:
        before = _cpu_seconds(stack)
        for _ in range(steps):
            await task.answer(task.events[-1].input_needed, output=f"Entry {len(task.events)}.")
            await task.until("input_needed")
        return (_cpu_seconds(stack) - before) / steps

    async def waiting_at(step: int) -> Task:
        calls = [call("look_up", number=n) for n in range(step + WAITS)]
        task = stack.start(calls, client_tools=[pb.ClientTool(name="look_up")], budget=UNLIMITED)
        await task.until("input_needed")
        await cost_of_steps(task, step - 1)
        return task

    tasks = [await waiting_at(middle - WAITS // 2) for middle in (EARLY_WAIT, LATE_WAIT)]
    turns = [
        [await cost_of_steps(task, WAITS_A_TURN) for task in tasks]
        for _ in range(WAITS // WAITS_A_TURN)
    ]
    for task in tasks:
        await stack.rpc("CancelTask", task_id=task.id)
        await task.finish()
    early, late = map(statistics.mean, zip(*turns, strict=True))
    return early, late


async def _compacted_steps(stack: Stack) -> Costs:
    """Both are means from one compaction to a later one, so both have prompts of the same sizes."""
    readings: list[float] = []

    def metered(turn: Any) -> Any:
        return lambda _: readings.append(_cpu_seconds(stack)) or turn

    calls = [bash(f"seq {10_000 + n} {10_400 + n}") for n in range(LATE_STEP + 100)]
    turns = [*map(metered, calls), DONE]
    task = await stack.run(turns, model={"primary": SMALL_MODEL}, budget=UNLIMITED)
    step, compactions = 0, []
    for event in task.assert_succeeded().events:
        step = event.model_turn.step or step
        if event.HasField("compacted"):
            compactions.append(step)

    def cost_from(first: int) -> float:
        later = [step for step in compactions if step >= first]
        start, end = later[0], later[CYCLES]
        return (readings[end] - readings[start]) / (end - start)

    return cost_from(EARLY_STEP), cost_from(LATE_STEP)


async def _compared(measure: str, run: Callable[[Stack], Awaitable[Costs]]) -> Figure:
    async with services() as stack:
        await _waiting_steps(stack)  # or the first steps would also pay for a cold service
        runs = [await run(stack) for _ in range(RUNS)]
    early, late = map(statistics.median, zip(*runs, strict=True))
    figure = f"{ms(early)} and {ms(late)}, {late / early:.2f} times"
    return Figure(measure, figure, f"within {TARGET} times", late <= TARGET * early)


async def late_wait() -> Figures:
    measure = "the agent service's CPU for a step that waits for the caller, at steps 15 and 190"
    yield await _compared(measure, _waiting_steps)


async def late_step() -> Figures:
    measure = "its CPU for a shell step, at steps 20 and 2,000, with the prompt's size held"
    yield await _compared(measure, _compacted_steps)


BENCHMARKS = [late_wait, late_step]
