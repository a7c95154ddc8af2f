"""`make eval` runs tasks on the configured model, or compares strategies on them."""

import argparse
import asyncio
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

from evals.cases import Case, read_cases
from evals.strategies import FORMS, Strategy
from workcell import Client, SandboxClient, WorkcellError, private_services
from workcell.agent import v1 as pb

TASKS_AT_ONCE = 4
SHOWN_FAULT_CHARS = 60


@dataclass(frozen=True)
class Outcome:
    fault: str
    result: pb.Result
    seconds: float


async def attempt(
    case: Case, strategy: Strategy, agent: Client, sandboxes: SandboxClient
) -> Outcome:
    started = time.monotonic()
    result = await agent.run(strategy.request_for(case))
    seconds = time.monotonic() - started
    if result.status == pb.TASK_STATUS_SUCCEEDED:
        fault = await case.fault_in(sandboxes, result.patch.diff, result.output)
    else:
        fault = f"{result.error.reason}: {result.error.message}"
    return Outcome(fault, result, seconds)


def cost_of(usages: Iterable[pb.Usage], shared_by: int = 1) -> str:
    usages = list(usages)
    if not all(usage.HasField("cost_usd") for usage in usages):
        return "unknown"
    return f"${sum(usage.cost_usd for usage in usages) / shared_by:.4f}"


def row(name: str, kind: str, verdict: str, outcomes: list[Outcome]) -> None:
    cost = cost_of(each.result.usage for each in outcomes)
    steps, seconds = sum(o.result.steps for o in outcomes), sum(o.seconds for o in outcomes)
    print(f"{name:20} {kind:9} {steps:5} {cost:>9} {seconds:7.1f}  {verdict}", flush=True)


async def evaluate(
    cases: list[Case], strategy: Strategy, agent: Client, sandboxes: SandboxClient
) -> list[Outcome]:
    slots = asyncio.Semaphore(TASKS_AT_ONCE)

    async def report(case: Case) -> Outcome:
        async with slots:
            outcome = await attempt(case, strategy, agent, sandboxes)
        # Quoted, as the agent's code may have written it.
        fault = f"failed: {outcome.fault[:SHOWN_FAULT_CHARS]!r}"
        row(case.name, case.kind, fault if outcome.fault else "passed", [outcome])
        return outcome

    print(f"{'task':20} {'kind':9} {'steps':>5} {'cost':>9} {'seconds':>7}")
    outcomes = await asyncio.gather(*map(report, cases))
    passed = sum(not outcome.fault for outcome in outcomes)
    row("total", "", f"{passed} of {len(cases)} passed ({passed / len(cases):.0%})", outcomes)
    return outcomes


def compare(outcomes_of: dict[str, list[Outcome]]) -> None:
    print(f"{'passed':>8} {'verified':>8} {'cost':>9} {'per pass':>9} {'seconds':>7}  strategy")
    for name, outcomes in outcomes_of.items():
        results = [each.result for each in outcomes]
        passed = sum(not each.fault for each in outcomes)
        usages = [result.usage for result in results]
        print(
            f"{f'{passed} of {len(outcomes)}':>8} {sum(each.verified for each in results):8} "
            f"{cost_of(usages):>9} {cost_of(usages, passed) if passed else '-':>9} "
            f"{sum(each.seconds for each in outcomes):7.1f}  {name}"
        )
        models = sorted({model for result in results for model in result.usage_by_model})
        for model in models if len(models) > 1 else ():
            own = (each.usage_by_model[model] for each in results if model in each.usage_by_model)
            print(f"{cost_of(own):>27} {'':17}    {model}")


async def evaluate_all(cases: list[Case], strategies: list[Strategy]) -> None:
    async with (
        private_services() as services,
        services.client() as agent,
        services.sandbox_client() as sandboxes,
    ):
        if not strategies:
            await evaluate(cases, Strategy(), agent, sandboxes)
            return
        outcomes_of = {}
        try:
            for strategy in strategies:
                print(f"Strategy {strategy.name}")
                outcomes_of[strategy.name] = await evaluate(cases, strategy, agent, sandboxes)
                print()
        finally:  # those that were paid for, even if a later one is refused
            compare(outcomes_of)


def main() -> int:
    cases = read_cases()
    parser = argparse.ArgumentParser("evals")
    parser.add_argument("tasks", nargs="*", help=", ".join(cases))
    parser.add_argument("--strategy", action="append", default=[], type=Strategy.parse, help=FORMS)
    options = parser.parse_args()
    if options.strategy:  # only a check can tell a strategy which try has succeeded
        cases = {name: case for name, case in cases.items() if case.visible_check}
    names = options.tasks or list(cases)
    if unknown := set(names) - set(cases):
        kind = "task with a visible check" if options.strategy else "task"
        parser.error(f"no {kind} is called {unknown.pop()}. Choose from {', '.join(cases)}.")
    try:
        asyncio.run(evaluate_all([cases[name] for name in names], options.strategy))
    except WorkcellError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


sys.exit(main())
