"""How long a person waits for a command-line agent to ask its model for the first time."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.agent import Figures, clocked
from benchmarks.measure import Figure
from tests.support import command
from tests.support.services import clean_environment
from tests.support.stack import DONE, MODEL_KEY, bash
from workcell.testing import ScriptedModel

LAUNCHES, FILES = 9, 100


async def launch() -> Figures:
    """Each side has run before, so its image, its bytecode and the disk's cache are warm."""

    async def ours(goal: str) -> None:
        variables = {"WORKCELL_MODEL_BASE_URL": model.base_url, "OPENROUTER_API_KEY": MODEL_KEY}
        environment = clean_environment(WORKCELL_DATA_DIR=Path(folder, "data"), **variables)
        ended = await command.run(command.WORKCELL, "run", goal, cwd=project, env=environment)
        if ended.code:
            raise RuntimeError(ended.err)

    async def theirs(goal: str) -> None:
        await peers.mini_swe_agent(model.base_url, goal)

    async def to_first_request(start: Callable[[str], Awaitable[None]], turn: Any) -> float:
        moments = [time.perf_counter()]
        goal = f"Goal {moments[0]}."
        model.script(goal, clocked([turn], moments))
        await start(goal)
        return moments[1] - moments[0]

    sides = [(ours, DONE), (theirs, bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"))]
    with tempfile.TemporaryDirectory() as folder:
        project = await asyncio.to_thread(_project, Path(folder, "project"))
        async with ScriptedModel() as model:
            _first, *rounds = [
                [await to_first_request(*side) for side in sides] for _ in range(1 + LAUNCHES)
            ]
    mine, peer = (statistics.median(times) for times in zip(*rounds, strict=True))
    yield Figure(
        "`workcell run`, from launch to the first model request",
        f"{mine:.2f} s",
        "ahead of mini-swe-agent",
        mine < peer,
    )
    yield Figure("the same by mini-swe-agent", f"{peer:.2f} s")


def _project(folder: Path) -> Path:
    folder.mkdir()
    for number in range(FILES):
        (folder / f"module_{number}.py").write_text(f"NUMBER = {number}\n" * 200)
    return folder


BENCHMARKS = [launch]
