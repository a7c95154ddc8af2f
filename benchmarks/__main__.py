"""`make bench` runs every benchmark, and `make bench ROWS="warm files"` some.

A benchmark is an async generator of `Figure`s, in the `BENCHMARKS` of one of the modules below.
"""

import argparse
import os
import platform

import uvloop

from benchmarks import (
    agent,
    checkpoints,
    console,
    launch,
    load,
    long_tasks,
    memory,
    sandbox,
    setup_cache,
    sizing,
    steady,
    tenants,
)

MODULES = [
    steady,
    launch,
    sandbox,
    checkpoints,
    agent,
    long_tasks,
    setup_cache,
    load,
    memory,
    tenants,
    sizing,
    console,
]
BENCHMARKS = {each.__name__: each for module in MODULES for each in module.BENCHMARKS}


async def report(names: list[str]) -> None:
    print(f"{os.cpu_count()} cores, {platform.machine()}, load {os.getloadavg()[0]:.1f}\n")
    print("| Row | Measure | Figure | Target | Met |\n|---|---|---|---|---|")
    for name in names:
        async for figure in BENCHMARKS[name]():
            met = {True: "yes", False: "no", None: ""}[figure.is_met]
            cells = (f"`{name}`", figure.measure, figure.value, figure.target, met)
            print(f"| {' | '.join(cells)} |", flush=True)


parser = argparse.ArgumentParser("benchmarks")
parser.add_argument("rows", nargs="*", help=", ".join(BENCHMARKS))
rows = parser.parse_args().rows or list(BENCHMARKS)
if unknown := set(rows) - set(BENCHMARKS):
    parser.error(f"no row is called {unknown.pop()}. Choose from {', '.join(BENCHMARKS)}.")
uvloop.run(report(rows))
