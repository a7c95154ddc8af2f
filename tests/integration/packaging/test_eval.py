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


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
async def test_a_check_fails_before_the_reference_and_passes_after(stack, case):
    async with SandboxClient(stack.sandbox.address, token=TOKEN) as sandboxes:
        assert await case.fault_in(sandboxes, b"", "")
        assert await case.fault_in(sandboxes, case.patch, case.answer) == ""


async def test_the_runner_judges_by_hidden_checks(stack):
    solve = bash(f"git apply <<'END'\n{CASES['redo'].patch.decode()}END")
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
