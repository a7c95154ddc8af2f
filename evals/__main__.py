"""`make eval` runs every task on the configured model, and `make eval TASKS="redo"` some."""

import argparse
import asyncio
import sys
import time
from dataclasses import dataclass

from evals.cases import Case, read_cases
from workcell import Client, SandboxClient, WorkcellError, private_services
from workcell.agent import v1 as pb

TASKS_AT_ONCE = 4
BUDGET = {"max_steps": 40, "max_duration": {"seconds": 900}}
SHOWN_FAULT_CHARS = 60


@dataclass(frozen=True)
class Outcome:
    fault: str
    steps: int
    cost_usd: float | None
    seconds: float


async def attempt(case: Case, agent: Client, sandboxes: SandboxClient) -> Outcome:
    started = time.monotonic()
    result = await agent.run(case.goal, workspace={"files": case.files}, budget=BUDGET)
    seconds = time.monotonic() - started
    if result.status == pb.TASK_STATUS_SUCCEEDED:
        fault = await case.fault_in(sandboxes, result.patch.diff, result.output)
    else:
        fault = f"{result.error.reason}: {result.error.message}"
    cost = result.usage.cost_usd if result.usage.HasField("cost_usd") else None
    return Outcome(fault, result.steps, cost, seconds)


def row(name: str, kind: str, verdict: str, outcomes: list[Outcome]) -> None:
    costs = [each.cost_usd for each in outcomes if each.cost_usd is not None]
    cost = f"${sum(costs):.4f}" if len(costs) == len(outcomes) else "unknown"
    steps, seconds = sum(o.steps for o in outcomes), sum(o.seconds for o in outcomes)
    print(f"{name:20} {kind:9} {steps:5} {cost:>9} {seconds:7.1f}  {verdict}", flush=True)


async def evaluate(cases: list[Case]) -> None:
    slots = asyncio.Semaphore(TASKS_AT_ONCE)
    async with (
        private_services() as services,
        services.client() as agent,
        services.sandbox_client() as sandboxes,
    ):

        async def report(case: Case) -> Outcome:
            async with slots:
                outcome = await attempt(case, agent, sandboxes)
            # Quoted, as the agent's code may have written it.
            fault = f"failed: {outcome.fault[:SHOWN_FAULT_CHARS]!r}"
            row(case.name, case.kind, fault if outcome.fault else "passed", [outcome])
            return outcome

        print(f"{'task':20} {'kind':9} {'steps':>5} {'cost':>9} {'seconds':>7}")
        outcomes = await asyncio.gather(*map(report, cases))
    passed = sum(not outcome.fault for outcome in outcomes)
    row("total", "", f"{passed} of {len(cases)} passed ({passed / len(cases):.0%})", outcomes)


def main() -> int:
    cases = read_cases()
    parser = argparse.ArgumentParser("evals")
    parser.add_argument("tasks", nargs="*", help=", ".join(cases))
    names = parser.parse_args().tasks or list(cases)
    if unknown := set(names) - set(cases):
        parser.error(f"no task is called {unknown.pop()}. Choose from {', '.join(cases)}.")
    try:
        asyncio.run(evaluate([cases[name] for name in names]))
    except WorkcellError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


sys.exit(main())
