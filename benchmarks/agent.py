"""One task at a time, on the real services, with the journal on disk and snapshots on."""

import asyncio
import io
import json
import random
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.measure import Figure, median_seconds, ms, seconds
from tests.support.stack import DONE, Stack, bash, call, running_stack
from workcell.agent import v1 as pb

Figures = AsyncIterator[Figure]
STEPS, RUNS, TOKENS, LONG_STEPS = 20, 5, 1000, 510
UNLIMITED = pb.Budget(max_steps=10_000, max_cost_usd=1e6)


@asynccontextmanager
async def services(sandbox_variables: Any = None, **variables: Any) -> AsyncIterator[Stack]:
    with tempfile.TemporaryDirectory() as folder:
        async with running_stack(Path(folder), sandbox_variables, **variables) as stack:
            (await stack.run([bash("true"), DONE])).assert_succeeded()
            yield stack


def clocked(turns: list[Any], asked_at: list[float]) -> list[Any]:
    """The same turns, which note when the model is asked for them."""

    def noting(turn: Any) -> Any:
        return lambda _: asked_at.append(time.perf_counter()) or turn

    return [noting(turn) for turn in turns]


def gaps(moments: list[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(moments)]


async def token() -> Figures:
    async def send_clock_readings(exchange: Any) -> None:
        exchange.start(200, "text/event-stream")
        for _ in range(TOKENS):
            await asyncio.sleep(0.005)
            delta = {"choices": [{"delta": {"content": f"{time.perf_counter()} "}}]}
            await exchange.send(f"data: {json.dumps(delta)}\n\n".encode())
        await exchange.send(b'data: {"choices":[{"finish_reason":"stop"}]}\n\n', last=True)

    async with services() as stack:
        stack.model.routes["POST /chat/completions"] = send_clock_readings
        delays = [
            time.perf_counter() - float(reply.event.text_delta.text)
            async for reply in stack.start([]).stream
            if reply.event.HasField("text_delta")
        ]
    delay = statistics.median(delays)
    measure = "a token, from the model's write to the caller's read, p50"
    yield Figure(measure, f"{delay * 1000:.2f} ms", "under 2 ms", delay < 0.002)


async def long_task() -> Figures:
    moments: list[float] = []
    turns = clocked([*(bash(f"echo {n}") for n in range(LONG_STEPS)), DONE], moments)
    async with services() as stack:
        task = (await stack.run(turns, budget=UNLIMITED)).assert_succeeded()
    turned, ended = (
        [event.time.ToNanoseconds() / 1e9 for event in task.events if event.HasField(kind)]
        for kind in ("model_turn", "tool_result")
    )
    acting = [end - turn for turn, end in zip(turned, ended, strict=False)]
    early, late = (statistics.median(acting[at - 10 : at + 10]) for at in (20, 500))
    measure = "steps 20 and 500, from the model's reply to the tool's result"
    yield Figure(measure, f"{ms(early)} and {ms(late)}", "within twice", late <= 2 * early)
    early, late = (statistics.median(gaps(moments)[at - 10 : at + 10]) for at in (20, 500))
    yield Figure("the same with the prompt sent and read", f"{ms(early)} and {ms(late)}")


async def large_workspace() -> Figures:
    """The second edit of a step waits for the first one's diff, so a step includes that."""
    edits = [
        call("edit_file", path="d0/f0", old_string=f"<{n}>", new_string=f"<{n + 1}>")
        for n in range(STEPS)
    ]
    shell_edits = [bash(f"echo {n} >>d0/f0") for n in range(STEPS)]
    costs = []
    async with services() as stack:
        for files in (2000, 20_000):
            archive = await stack.upload(await asyncio.to_thread(_tree, files))
            moments = [time.perf_counter()]
            turns = clocked([*edits, *shell_edits, DONE], moments)
            (await stack.run(turns, workspace={"artifact_id": archive})).assert_succeeded()
            first, *steps = gaps(moments)
            costs.append(
                (first, statistics.median(steps[:STEPS]), statistics.median(steps[STEPS:]))
            )
    names = ("unpacking and the first snapshot", "an `edit_file` step", "an edit by `bash`")
    for index, (name, small, large) in enumerate(zip(names, *costs, strict=True)):
        yield Figure(
            f"{name}, with 2,000 and with 20,000 files of 10 kB",
            f"{ms(small)} and {ms(large)}",
            "under 300 ms, and linear" if index else "linear",
            large <= 12 * small and (large < 0.3 or not index),
        )


def _tree(files: int) -> bytes:
    buffer, chance = io.BytesIO(), random.Random(1)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for number in range(files):
            content = b"<0>\n" + chance.randbytes(4900).hex("\n", 40).encode() + b"\n"
            member = tarfile.TarInfo(f"d{number // 100}/f{number}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


async def interruptions() -> Figures:
    async def cancelling(stack: Stack) -> float:
        task = stack.start([bash("echo x >f; echo started; sleep 600")])
        await task.until("tool_output")
        return await seconds(
            asyncio.gather(stack.rpc("CancelTask", task_id=task.id), task.finish())
        )

    async def resuming(stack: Stack) -> float:
        task = stack.start([bash("echo started; sleep 0.2"), DONE])
        await task.until("tool_output")
        await asyncio.gather(stack.agent.kill(), stack.sandbox.kill())
        started = time.perf_counter()
        await asyncio.gather(stack.agent.start(), stack.sandbox.start())
        task.reconnect()
        await task.until("tool_result")
        return time.perf_counter() - started

    async def failing_over(stack: Stack) -> float:
        name = stack.model.add_model(f"down/{time.time_ns()}")
        stack.model.set_outage(name, "reset")
        return await seconds(stack.run([DONE], model={"primary": name}))

    async with services() as stack:
        for measure, action, limit in (
            ("`CancelTask` in mid-command, to `finished`", cancelling, 1),
            ("restarting both services after SIGKILL, to the command's result", resuming, 5),
            ("a primary that resets in mid-stream, to the fallback's answer", failing_over, 5),
        ):
            worst = max([await action(stack) for _ in range(RUNS)])
            yield Figure(f"{measure}, worst of {RUNS}", ms(worst), f"{limit} s", worst < limit)


async def cli() -> Figures:
    async def show_help() -> None:
        command = Path(sys.executable).with_name("workcell")
        process = await asyncio.create_subprocess_exec(
            command, "--help", stdout=asyncio.subprocess.DEVNULL
        )
        if await process.wait():
            raise RuntimeError("workcell --help failed")

    taken = await median_seconds(show_help, 20)
    yield Figure("`workcell --help`", ms(taken), "under 200 ms", taken < 0.2)


BENCHMARKS = [token, long_task, large_workspace, interruptions, cli]
