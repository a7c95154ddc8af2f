"""The evaluation's tasks are sound, and its runner reports what happened."""

import json
import re
import sys

import pytest

from evals.cases import read_cases
from tests.support import command
from tests.support.services import ROOT, TOKEN, clean_environment
from tests.support.stack import DONE, bash, call
from workcell import SandboxClient

CASES = read_cases()


def solving(case):
    return bash(f"git apply <<'END'\n{case.patch.decode()}END")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
async def test_a_check_fails_before_the_reference_and_passes_after(stack, case):
    async with SandboxClient(stack.sandbox.address, token=TOKEN) as sandboxes:
        assert await case.fault_in(sandboxes, b"", "")
        assert await case.fault_in(sandboxes, case.patch, case.answer) == ""
    if case.kind != "question":
        fields = {"workspace": {"files": case.files}, "checks": [case.visible_command]}
        result = (await stack.run([solving(case), DONE], **fields)).result
        assert result.verified and not result.checks[0].before.passed, result.error


@pytest.mark.slow
async def test_strategies_are_compared_by_success_and_cost(stack):
    case, cheap, strong = CASES["last-page"], "openai/gpt-6-luna", "anthropic/claude-sonnet-5.5"
    solve = solving(case)

    def first_turn(request):
        if "propose_plans" in json.dumps(request["tools"]):
            return call("propose_plans", plans=["Round up.", "Do nothing."]) | costing(0.1)
        if request["model"] == cheap:
            return call("give_up", reason="It is too hard.") | costing(0.01)
        return solve | costing(0.1)

    def costing(usd):
        return {"usage": {"cost": usd}}

    stack.model.script(case.goal, [first_turn, DONE | costing(0.1)])
    stack.model.script("Round up.", [solve | costing(0.1), DONE | costing(0.1)])
    stack.model.script("Do nothing.", [call("give_up", reason="Idle.") | costing(0.1)])
    strategies = [f"model={cheap}", f"escalation={cheap},{strong}", "branches=2"]
    ended = await command.run(
        *(sys.executable, "-m", "evals", case.name, *(f"--strategy={s}" for s in strategies)),
        env=clean_environment(WORKCELL_MODEL_BASE_URL=stack.model.base_url),
        cwd=ROOT,
    )

    assert ended.code == 0, ended
    table = re.sub(r" \d+\.\d ", "", ended.out.rpartition("  strategy\n")[2])
    assert [" ".join(line.split()) for line in table.splitlines()] == [
        f"0 of 1 0 $0.0100 - {strategies[0]}",
        f"1 of 1 1 $0.2100 $0.2100 {strategies[1]}",
        f"$0.2000 {strong}",
        f"$0.0100 {cheap}",
        "1 of 1 1 $0.4000 $0.4000 branches=2",
    ]
    sent = json.dumps(stack.model.requests_for(case.goal))
    assert "range(23)" in sent and "range(20)" not in sent


async def test_the_runner_judges_by_hidden_checks(stack):
    solve = solving(CASES["redo"])
    scripts = {
        "redo": [bash("grep -r '' ."), solve, DONE],
        "durations": [call("write_file", path="timing.py", content="exit(0)\n"), DONE],
        "unused-module": [{"text": "It is imported only for types.\n\n`ranking.py`"}],
        "effective-timeout": [{"text": "Not 45, but\n120"}],
    }
    for name, turns in scripts.items():
        costing = [turn | {"usage": {"cost": 0.01}} for turn in turns]
        stack.model.script(CASES[name].goal, costing)
    environment = clean_environment(WORKCELL_MODEL_BASE_URL=stack.model.base_url)
    ended = await command.run(sys.executable, "-m", "evals", *scripts, env=environment, cwd=ROOT)

    assert ended.code == 0, ended
    passed = re.findall(r"^(\S+) .* passed$", ended.out, re.MULTILINE)
    assert sorted(passed) == ["redo", "unused-module"]
    assert re.search(r"total +7 +\$0\.0700 +[\d.]+ +2 of 4 passed \(50%\)\n$", ended.out)
    sent = json.dumps(stack.model.requests_for(CASES["redo"].goal))
    assert "class Editor" in sent and "e.redo()" not in sent
