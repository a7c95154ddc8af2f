"""Many tasks, at once and in a row."""

import asyncio
import os
import statistics
import time
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from benchmarks.agent import Figures, services
from benchmarks.measure import Figure, mib, ms, seconds
from tests.support.sandboxes import MIB, resident_bytes
from tests.support.services import ServiceProcess, eventually
from tests.support.stack import DONE, Stack, bash, call, containers_of
from workcell.agent import v1 as pb

STREAMS, FEW_STREAMS, SANDBOXES, IN_A_ROW = 600, 100, 100, 2000
TURN_SECONDS, RUNS = 2, 3


async def _timed(stack: Stack, goal: str, **fields: Any) -> tuple[float, bool]:
    started = time.perf_counter()
    task = await stack.submit(pb.RunTaskRequest(goal=goal, **fields)).finish()
    return time.perf_counter() - started, task.result.status == pb.TASK_STATUS_SUCCEEDED


def streaming_turns() -> list[Any]:
    """Three turns, whose text trickles in over their whole length."""
    speech = {"text": "Some words of a reply. " * 8, "stream_seconds": TURN_SECONDS}
    plans = [call("todo_write", steps=[{"id": "1", "text": f"Step {n}"}]) for n in range(2)]
    return [*(speech | plan for plan in plans), speech]


class _Burst(NamedTuple):
    p95: float
    failed: int
    cpu_a_task: float
    callers_cpu_a_task: float


async def _burst(stack: Stack, goal: str, tasks: int) -> _Burst:
    agent = psutil.Process(stack.agent.process.pid)
    before, own_before = sum(agent.cpu_times()[:2]), time.process_time()
    results = await asyncio.gather(*(_timed(stack, goal) for _ in range(tasks)))
    return _Burst(
        statistics.quantiles([taken for taken, _ in results], n=20)[-1],
        sum(not succeeded for _, succeeded in results),
        (sum(agent.cpu_times()[:2]) - before) / tasks,
        (time.process_time() - own_before) / tasks,
    )


async def streams() -> Figures:
    async with services(WORKCELL_MAX_RUNNING_TASKS=STREAMS) as stack:
        goal = stack.script(streaming_turns())
        few = [await _burst(stack, goal, FEW_STREAMS) for _ in range(RUNS)]
        alone = await seconds(_timed(stack, goal))  # once warm, or it would loosen the target
        many = [await _burst(stack, goal, STREAMS) for _ in range(RUNS)]
        peak = resident_bytes(stack.agent, "VmHWM")
    failed = sum(run.failed for run in few + many)
    p95, _, cpu, callers_cpu = map(statistics.median, zip(*many, strict=True))
    yield Figure(f"{STREAMS} tasks streaming at once: failed", str(failed), "0", not failed)
    yield Figure("the agent service's peak memory", mib(peak), "under 500 MiB", peak < 500 * MIB)
    figure = f"{p95:.1f} s, against {alone:.1f} s"
    yield Figure("their p95, against one task alone", figure, "within twice", p95 <= 2 * alone)
    yield Figure("the agent service's CPU for each of them", ms(cpu), "15 ms", cpu <= 0.015)
    cpu = statistics.median(run.cpu_a_task for run in few)
    yield Figure(f"the same with {FEW_STREAMS} at once", ms(cpu))
    yield Figure("the callers' and the scripted model's CPU for each task", ms(callers_cpu))


async def sandboxed_tasks() -> Figures:
    """No task gets its last turn until all hold a sandbox."""
    everyone = asyncio.Barrier(SANDBOXES)

    async def once_all_are_here(_: Any) -> Any:
        await everyone.wait()
        return DONE

    settings = {"WORKCELL_KEEP_SANDBOX_SECONDS": 0, "WORKCELL_MAX_RUNNING_TASKS": SANDBOXES}
    async with services({"WORKCELL_POOL_SIZE": 0}, **settings) as stack:
        goal = stack.script([bash("echo 1 >a"), bash("cat a >b"), once_all_are_here])
        results = await asyncio.gather(*(_timed(stack, goal) for _ in range(SANDBOXES)))

        async def none_is_left() -> bool:
            return not await containers_of(stack.sandbox.data_dir)

        with suppress(TimeoutError):
            await eventually(none_is_left)
        leaked = len(await containers_of(stack.sandbox.data_dir))
    failed = sum(not succeeded for _, succeeded in results)
    yield Figure(
        f"{SANDBOXES} tasks with sandboxes at once",
        f"{failed} failed, {leaked} containers left, in {max(results)[0]:.0f} s",
        "none, and none",
        not failed and not leaked,
    )


def _footprint(service: ServiceProcess) -> tuple[int, int, int]:
    counts = [len(os.listdir(f"/proc/{service.process.pid}/{part}")) for part in ("fd", "task")]
    return resident_bytes(service), counts[0], counts[1]


async def endurance() -> Figures:
    """Every tenth task has a workspace and a sandbox."""
    async with services(WORKCELL_KEEP_SANDBOX_SECONDS=0) as stack:
        plain = stack.script([call("todo_write", steps=[]), DONE])
        sandboxed = stack.script([bash("echo 2 >>a"), DONE])
        samples = []
        for number in range(1, IN_A_ROW + 1):
            fields = {} if number % 10 else {"workspace": {"files": {"a": b"1\n"}}}
            if not (await _timed(stack, sandboxed if fields else plain, **fields))[1]:
                raise RuntimeError(f"Task {number} failed.")
            if number in (IN_A_ROW // 10, IN_A_ROW):
                await asyncio.sleep(2)  # The last sandbox goes, and the pool refills.
                samples.append([_footprint(stack.agent), _footprint(stack.sandbox)])
    for name, early, late in zip(("agent", "sandbox"), *samples, strict=True):
        yield Figure(
            f"the {name} service after 200 and after 2,000 tasks in a row",
            f"{mib(early[0])} and {mib(late[0])}; {early[1]} and {late[1]} descriptors; "
            f"{early[2]} and {late[2]} threads",
            "flat",
            all(after <= 1.1 * before + 2 for before, after in zip(early, late, strict=True)),
        )


BENCHMARKS = [streams, sandboxed_tasks, endurance]
