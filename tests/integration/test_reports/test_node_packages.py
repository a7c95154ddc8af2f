"""jest, vitest and mocha: an old version on an old Node, and a new one on a new Node."""

import json

import pytest

from tests.integration.test_reports.support import NEW_TOOLS, changes

pytestmark = pytest.mark.slow

SCRIPTS = {"jest": "jest", "vitest": "vitest run --globals", "mocha": "mocha"}
FIX = {"calc.js": "exports.add = (a, b) => a + b;\n"}
FILES = {
    "calc.js": "exports.add = (a, b) => a - b;\n",
    "test/calc.test.js": """
        const assert = require("assert");
        const { add } = require("../calc.js");
        describe("add", () => {
          it("sum", () => assert.equal(add(2, 3), 5));
          (add.slow ? it.skip : it)("zero", () => assert.equal(add(2, 0), 2));
        });
        """,
    "test/other.test.js": 'it(`at ${Date.now()}`, () => {}); it("twice", () => {});'
    'it("twice", () => {});',
}
SUM, ZERO = "test/calc.test.js::add > sum", "test/calc.test.js::add > zero"
KINDS = """
    describe("group", () => {
      it("passes", () => {});
      it("fails", () => { throw new Error("no"); });
      it.skip("skips", () => {});
      it("sees no probe", () => { if (process.env.WORKCELL_PROBES) throw new Error(); });
    });
    """


def manifest(script):
    return {"package.json": json.dumps({"scripts": {"test": script}})}


@pytest.fixture(params=SCRIPTS)
def runner(request):
    return request.param


@pytest.fixture(params=["old", "new"])
async def project(request, runners, runner):
    runners.env = NEW_TOOLS if request.param == "new" else {}
    await runners.write(manifest(SCRIPTS[runner]))
    await runners.link_packages(request.param)
    return runners


async def test_each_outcome_is_reported(project, runner):
    ran = await project.check_unchanged("npm test", {"test/a.test.js": KINDS})

    assert ran.outcomes == {
        "test/a.test.js::group > passes": "passed",
        "test/a.test.js::group > fails": "failed",
        "test/a.test.js::group > skips": "skipped",
        "test/a.test.js::group > sees no probe": "passed",
    }
    assert [(each.runner, each.ending) for each in ran.report.invocations] == [(runner, "complete")]


async def test_a_fix_and_a_skip_are_seen_across_workers(project, runner):
    flag = {"jest": "--maxWorkers=2", "vitest": "", "mocha": "--parallel --jobs 2"}[runner]
    patch = {"calc.js": FIX["calc.js"] + "exports.add.slow = true;"}
    found = await project.compare(f"npm test -- {flag}", FILES, patch)

    assert found == changes(fixed=[SUM], missing=[ZERO], passed_count=4)


async def test_stopping_at_a_failure_leaves_no_test_missing(project, runner):
    command = "npm test -- " + ("--bail=1" if runner == "vitest" else "--bail")
    found = await project.compare(command, FILES | FIX, {"calc.js": FILES["calc.js"]})

    assert (found.broken, found.missing, found.problem) == ([SUM], [], "")


async def test_an_exit_with_0_at_import_never_passes(project):
    ran = await project.check("npm test", FILES | {"calc.js": "process.exit(0)"})

    assert ran.exit.code != 0 or "left no complete report" in ran.problem


async def test_code_that_did_not_load_is_fixed(project, runner):
    found = await project.compare("npm test", FILES | {"calc.js": "("}, FIX)

    loading = "(loading the tests)" if runner == "mocha" else "test/calc.test.js"
    assert found == changes(fixed=[loading], passed_count=5)


async def test_passing_with_no_tests_is_a_problem_and_asking_the_version_is_not(project, runner):
    flag = "--grep nothing" if runner == "mocha" else "--passWithNoTests nothing"
    ran = await project.check(f"npm test -- {flag}", FILES)

    assert (ran.exit.code, ran.problem) == (0, f"{runner} ran no test.")
    assert (await project.check(f"node_modules/.bin/{runner} --version")).report is None
