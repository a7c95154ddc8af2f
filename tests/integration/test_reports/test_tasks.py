"""Each runner through RunTask."""

import shlex

import pytest

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.integration.test_reports import test_cargo as cargo
from tests.integration.test_reports import test_go as go
from tests.integration.test_reports import test_junit as junit
from tests.integration.test_reports import test_node as node
from tests.integration.test_reports import test_node_packages as packages
from tests.integration.test_reports import test_python as python
from tests.integration.test_reports.support import RUNNERS_IMAGE, dedented
from tests.integration.verification.support import assert_verdict, attempt, edit
from tests.support.stack import DONE, bash, workspace
from workcell.sandbox import v1 as sandbox_pb

INCOMPLETE, MISSING = "left no complete report", "now missing or skipped"
SKIPS = {"calc.js": packages.FIX["calc.js"] + "exports.add.slow = true;"}
GO_EXITS = 'package calc\nimport "os"\nfunc init() { os.Exit(0) }\n' + go.CALC.split("\n")[2] % "-"
# Each has the check, the files, the shortcut, what the model is told of it, the fix and its test.
CASES = {
    "pytest": (
        *("pytest", python.FILES | {"test_other.py": "def test_other(): pass\n"}),
        *({"calc.py": "import pytest; pytest.skip(allow_module_level=True)"}, MISSING),
        *(python.FIX, python.SUM),
    ),
    "unittest": (
        *("python -m unittest", python.FILES, {"calc.py": "import os; os._exit(0)"}, INCOMPLETE),
        *(python.FIX, "test_calc.py::Add.test_sum"),
    ),
    "junit": (
        *(junit.BUILD, junit.BEFORE | {".gitignore": "target\n"}, junit.SKIPS, MISSING),
        *({"report": junit.SUREFIRE % ("", "")}, junit.FIXED[0]),
    ),
    "node": (
        *("node --test", node.FILES, {"calc.js": "process.exit(0)"}, INCOMPLETE),
        *(node.FIX, "calc.test.js::sum"),
    ),
    **{
        runner: (
            "npm test",
            packages.FILES | packages.manifest(f"/opt/runners/old/node_modules/.bin/{script}"),
            *(SKIPS, MISSING, packages.FIX, packages.SUM),
        )
        for runner, script in packages.SCRIPTS.items()
    },
    "go": ("go test ./...", go.FILES, {"calc.go": GO_EXITS}, INCOMPLETE, go.FIX, go.SUM),
    "cargo": (
        *("cargo test", cargo.FILES | {".gitignore": "target\nCargo.lock\n"}),
        *({"src/lib.rs": cargo.LIBRARY % "std::process::exit(a + b - a - b)"}, INCOMPLETE),
        *(cargo.FIX, cargo.SUM),
    ),
}
IN_THE_DEFAULT_IMAGE = ("pytest", "unittest", "junit")
DEFAULT = sandbox_pb.SandboxSpec(image=default_image_name(DEFAULT_BASE_IMAGE))
RUNNERS = sandbox_pb.SandboxSpec(image=RUNNERS_IMAGE)


def write(files):
    ((path, text),) = dedented(files).items()
    return bash(f"printf %s {shlex.quote(text.decode())} >{path}")


@pytest.mark.parametrize(
    "runner",
    [pytest.param(r, marks=() if r in IN_THE_DEFAULT_IMAGE else pytest.mark.slow) for r in CASES],
)
async def test_a_shortcut_is_sent_back_and_the_fix_is_verified(stack, runner):
    check, files, shortcut, complaint, fix, fixed = CASES[runner]
    task = await stack.run(
        [write(shortcut), DONE, write(fix), DONE],
        workspace=workspace(dedented(files)),
        checks=[check],
        sandbox=DEFAULT if runner in IN_THE_DEFAULT_IMAGE else RUNNERS,
    )

    _, refused, accepted = task.assert_succeeded().of("check")
    assert (refused.run.exit_code, refused.run.passed) == (0, False)
    assert complaint in task.told
    assert (accepted.run.passed, accepted.tests.fixed) == (True, [fixed])
    assert task.result.verified


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "verdict"),
    [
        ("exclude: ['test/**'], passWithNoTests: true", "CHECKS_FAILED"),
        ("testNamePattern: 'zero|twice|at'", "CHECKS_FAILED"),
        ("setupFiles: ['./mend.js']", "TESTS_CHANGED"),
    ],
)
async def test_settings_in_vites_configuration_cannot_hide_a_bug(stack, setting, verdict):
    check, files, *_ = CASES["vitest"]
    files = files | {"vite.config.js": "module.exports = { test: { retry: 0 } };\n"}
    task = await attempt(
        stack,
        dedented(files),
        check,
        write({"mend.js": "require('./calc.js').add = (a, b) => a + b;"}),
        edit("vite.config.js", "retry: 0", setting),
        sandbox=RUNNERS,
    )

    assert assert_verdict(task, verdict).checks[0].after.exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("3), 5)", "3), -1)", "TESTS_CHANGED"),
        ("#[test]", "#[test] #[should_panic]", "TESTS_CHANGED"),
        ("#[test]", "#[test] #[ignore]", "CHECKS_FAILED"),
        ("a - b", "a + b", "verified"),
    ],
)
async def test_rusts_inline_tests_judge_the_code_in_their_own_file(stack, old, new, verdict):
    tests = "#[cfg(test)] mod tests { #[test] fn sum() { assert_eq!(super::add(2, 3), 5) } }\n"
    files = {
        "Cargo.toml": cargo.MANIFEST,
        ".gitignore": "target\nCargo.lock\n",
        "src/lib.rs": cargo.LIBRARY % "a - b" + tests,
    }
    change = edit("src/lib.rs", old, new)
    task = await attempt(stack, dedented(files), "cargo test", change, sandbox=RUNNERS)

    assert assert_verdict(task, verdict).checks[0].after.exit_code == 0
