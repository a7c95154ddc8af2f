"""The page of a long task, in Chromium."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from playwright.async_api import Page

from benchmarks.agent import UNLIMITED, Figures
from benchmarks.measure import Figure, median_seconds, ms, seconds
from tests.integration.console.support import open_console, sign_in
from tests.integration.frontends.support import PausedTurn
from tests.support.browser import chromium
from tests.support.services import TOKEN
from tests.support.stack import bash, running_stack

STEPS, RUNS = 2000, 3
# Its history is summarised often, so that the steps before the measurement take little time.
SMALL_WINDOW = {"primary": "scripted/small"}
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
SHOWN = "(id) => document.getElementById(id)"


async def task_page() -> Figures:
    """Each step has a sentence of Markdown, and a command with ten lines of output."""
    turns = [bash(f"seq {n} {n + 9}") | {"text": f"Trying **case {n}**."} for n in range(STEPS)]
    further = [PausedTurn(bash(f"echo {n}")) for n in range(RUNS + 1)]
    with tempfile.TemporaryDirectory() as folder:
        async with (
            running_stack(Path(folder)) as stack,
            open_console(stack, Path(folder) / "console") as console,
            chromium() as browser,
        ):
            task = console.stack.start(
                turns + [each.turn for each in further], budget=UNLIMITED, model=SMALL_WINDOW
            )
            await task.until("model_turn", lambda turn: turn.step == STEPS)
            await further[0].asked.wait()
            page = await browser.new_page()
            await page.goto(f"{console.url}/console/tasks/{task.id}")
            await sign_in(page, TOKEN)
            await _shown(page, STEPS)

            opening = await median_seconds(lambda: _reload(page), RUNS)
            yield Figure(f"opening a running task of {STEPS:,} steps", f"{opening:.1f} s")
            keys = []
            await page.get_by_label("Steer the agent").focus()
            for key in "a" * 20:
                keys.append(await seconds(_press(page, key)))
            yield Figure("a key in its message box, to the paint", ms(statistics.median(keys)))
            steps = []
            for number, paused in enumerate(further[:RUNS], STEPS + 1):
                await paused.asked.wait()
                await asyncio.sleep(1)
                started = time.perf_counter()
                paused.released.set()
                await _shown(page, number)
                steps.append(time.perf_counter() - started)
            yield Figure("its next step, from the model to the paint", ms(statistics.median(steps)))
            await console.stack.rpc("CancelTask", task_id=task.id)
            further[-1].released.set()


async def _shown(page: Page, step: int) -> None:
    await page.wait_for_function(SHOWN, arg=f"step-{step}", timeout=0)
    await page.evaluate(PAINTED)


async def _reload(page: Page) -> None:
    await page.reload()
    await _shown(page, STEPS)


async def _press(page: Page, key: str) -> None:
    await page.keyboard.press(key)
    await page.evaluate(PAINTED)


BENCHMARKS = [task_page]
