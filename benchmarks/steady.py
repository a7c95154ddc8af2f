"""The headline figures: a shell command and a step, while other work keeps starting."""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks import peers
from benchmarks.agent import STEPS, clocked, gaps, services
from benchmarks.measure import Figure, ms, seconds
from benchmarks.sandbox import TRUE, Figures, engine, service
from tests.support.sandboxes import create
from tests.support.stack import DONE, bash
from workcell.sandbox import v1 as pb

RUNS, RUN_SECONDS, TASKS = 3, 10, 10
START_EVERY_SECONDS = 1
SCRIPT = "echo hello"

Action = Callable[[], Awaitable[object]]
Run = Callable[[], Awaitable[list[float]]]


@dataclass(frozen=True)
class Latency:
    p50: float
    p99: float

    def __str__(self) -> str:
        return f"{ms(self.p50)} and {ms(self.p99)}"


async def _in_turns(*sides: Run) -> list[Latency]:
    """Each percentile is the median of the runs. The machine's drift falls on every side."""
    cuts = defaultdict(list)
    for _ in range(RUNS):
        for side in sides:
            cuts[side].append(statistics.quantiles(await side(), n=100, method="inclusive"))
    return [
        Latency(*(statistics.median(run[at - 1] for run in cuts[side]) for at in (50, 99)))
        for side in sides
    ]


@asynccontextmanager
async def _meanwhile(start: Action) -> AsyncIterator[None]:
    async def repeat() -> None:
        while True:
            await asyncio.gather(start(), asyncio.sleep(START_EVERY_SECONDS))

    async with asyncio.TaskGroup() as group:
        repeating = group.create_task(repeat())
        yield
        repeating.cancel()


async def _for_a_run(action: Action) -> list[float]:
    times, total = [], 0.0
    while total < RUN_SECONDS:
        times.append(await seconds(action()))
        total += times[-1]
    return times


async def warm() -> Figures:
    async def use_another() -> None:
        async with await create(stub) as other:
            await other.run(SCRIPT)

    async with service(WORKCELL_POOL_SIZE=2) as (_, stub):
        box = await create(stub)
        listing = pb.ListDirectoryRequest(sandbox_id=box.id)
        async with _meanwhile(use_another):
            shell, plain, rex, direct, operation = await _in_turns(
                partial(_for_a_run, partial(box.run, SCRIPT)),
                partial(asyncio.to_thread, peers.docker_exec, engine(), SCRIPT, RUN_SECONDS),
                partial(asyncio.to_thread, peers.swe_rex_execute, engine(), SCRIPT, RUN_SECONDS),
                partial(_for_a_run, partial(box.run, **TRUE)),
                partial(_for_a_run, lambda: stub.ListDirectory(listing)),
            )
    factor = plain.p50 / shell.p50
    yield Figure(
        "a shell command, p50 and p99",
        f"{shell}, {factor:.1f} times faster than `docker exec` at p50",
        "20 times, and ahead of SWE-ReX",
        factor >= 20 and shell.p50 < rex.p50,
    )
    yield Figure("the same by `docker exec`", str(plain))
    yield Figure("the same by SWE-ReX's `execute`", str(rex))
    yield Figure("`true` as `argv`, with no shell", str(direct))
    yield Figure("`ListDirectory`", str(operation))


async def step() -> Figures:
    """A step is the time from one request to the next, as the model sees it."""

    async def ours(turns: list[Any]) -> None:
        (await stack.run(turns)).assert_succeeded()

    async def theirs(turns: list[Any]) -> None:
        await peers.mini_swe_agent(stack.model.base_url, stack.script(turns))

    async def back_to_back(run: Callable[[list[Any]], Awaitable[None]], last: Any) -> list[float]:
        steps = []
        for _ in range(TASKS):
            moments: list[float] = []
            await run(clocked([*(bash(f"echo {n}") for n in range(STEPS)), last], moments))
            steps += gaps(moments)
        return steps

    async with services() as stack, _meanwhile(lambda: ours([bash(SCRIPT), DONE])):
        mine, peer = await _in_turns(
            partial(back_to_back, ours, DONE),
            partial(back_to_back, theirs, bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")),
        )
    factor = peer.p50 / mine.p50
    yield Figure(
        "a step of ten 20-step shell tasks, back to back, p50 and p99",
        f"{mine}, {factor:.1f} times faster than mini-swe-agent at p50",
        "8 times",
        factor >= 8,
    )
    yield Figure("the same by mini-swe-agent", str(peer))


BENCHMARKS = [warm, step]
