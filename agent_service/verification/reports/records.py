"""Reads a probe's record of one invocation. probes/record.py has the format."""

import io

from agent_service.journal.test_report import Invocation
from agent_service.verification.reports.names import WORKSPACE, clean
from agent_service.verification.reports.suites import OUTCOMES, Suites

RUNNERS = ("pytest", "unittest", "node --test", "jest", "vitest", "mocha", "go test", "cargo test")


def read_record(text: str, suites: Suites) -> Invocation:
    runner, ending = "A test runner", ""
    running: dict[str, None] = {}
    for line in io.StringIO(text, newline="\n"):
        if not line.endswith("\n"):
            break
        match line[:-1].split("\t", 4):
            case [outcome, suite, test, file] if outcome in OUTCOMES:
                suites.add(outcome, suite, test, file)
            case ["start", name] if name in RUNNERS:
                runner = name
            case ["enter", part]:
                running[part] = None
            case ["leave", part]:
                running.pop(part, None)
            case ["end", how] if ending != "stopped":
                ending = how

    invocation = Invocation(runner=runner, suites=suites.take())
    failing = {suite.name for suite in invocation.suites if suite.failed or suite.errors}
    # A part that crashed is among the failures already.
    parts = [clean(part.removeprefix(WORKSPACE)) for part in running]
    if early_exits := [part for part in parts if part not in failing]:
        invocation.cause = f"{early_exits[0] or './'} exited before its tests had finished"
    elif ending == "complete" and not parts:
        invocation.ending = "complete"
    elif ending and failing:
        invocation.ending = "stopped"
    elif ending:
        invocation.cause = "it stopped before all of its tests had run, though none had failed"
    return invocation
