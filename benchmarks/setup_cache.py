"""What the setup cache saves, on projects whose dependencies come from the public registries."""

import json
import statistics
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass

from benchmarks.agent import clocked, services
from benchmarks.measure import Figure
from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.support.mirror import mirror_variables
from tests.support.stack import DONE, Stack, call, workspace
from workcell.agent import v1 as pb

RUNS, FACTOR = 3, 10
PIP = ["django==5.1.4", "pandas==2.2.3", "requests==2.32.3", "sqlalchemy==2.0.36"]
NPM = {"eslint": "9.17.0", "express": "4.21.2", "jest": "29.7.0", "typescript": "5.7.2"}
PROJECTS = {
    "pip": (
        {"requirements.txt": "\n".join(PIP), "source": "import pandas; assert 1 == 2\n"},
        "python source",
    ),
    "npm": (
        {
            "package.json": json.dumps({"name": "app", "dependencies": NPM}),
            "source": "require('express'); require('assert')(1 == 2)\n",
        },
        "node source",
    ),
}
FIX = call("edit_file", path="source", old_string="1 == 2", new_string="2 == 2")


@dataclass(frozen=True)
class Timed:
    """In seconds, and without the checks' own."""

    until_model: float
    setup: float
    verification: float


async def setup_cache() -> AsyncIterator[Figure]:
    """Each first task has a variable of its own, so it gets no earlier run's downloads."""
    image = {"WORKCELL_SANDBOX_IMAGE": default_image_name(DEFAULT_BASE_IMAGE)}
    async with services(mirror_variables() | image) as stack:
        for manager, (files, check) in PROJECTS.items():
            firsts, seconds, laters = [], [], []
            for _ in range(RUNS):
                scope = uuid.uuid4().hex
                firsts.append(await _timed(stack, files, check, scope))
                seconds.append(await _timed(stack, files, check, scope))
                commit = files | {"source": f"\n{files['source']}"}
                laters.append(await _timed(stack, commit, check, scope))
            first = statistics.median(each.until_model for each in firsts)
            for name, runs in (("a second task", seconds), ("one on a later commit", laters)):
                taken = statistics.median(each.until_model for each in runs)
                measure = f"{manager}: {name}, from the request to the first model call"
                yield _compared(measure, taken, first, "the first")
            yield _compared(
                f"{manager}: verifying an edit to the source",
                statistics.median(each.verification for each in firsts),
                statistics.median(each.setup for each in firsts),
                "its setup",
            )


def _compared(measure: str, taken: float, baseline: float, name: str) -> Figure:
    value = f"{taken:.2f} s, {baseline / taken:.0f} times faster than {name} ({baseline:.1f} s)"
    return Figure(measure, value, f"{FACTOR} times", baseline / taken >= FACTOR)


async def _timed(stack: Stack, files: dict[str, str], check: str, scope: str) -> Timed:
    moments = [time.perf_counter()]
    task = await stack.run(
        clocked([FIX, DONE], moments),
        workspace=workspace(files),
        detect_setup=True,
        setup_allowed_hosts=["*"],
        checks=[check],
        sandbox={"env": {"RUN": scope}},
    )
    requested, first_call, answered, finished = *moments, time.perf_counter()
    if not task.result.verified:
        raise RuntimeError(task.result.error.message)
    before, after = _seconds(each.run for each in task.of("check"))
    setup = sum(_seconds(task.of("setup")))
    return Timed(first_call - requested - before, setup, finished - answered - after)


def _seconds(runs: Iterable[pb.CommandRun]) -> list[float]:
    return [run.duration.ToNanoseconds() / 1e9 for run in runs]


BENCHMARKS = [setup_cache]
