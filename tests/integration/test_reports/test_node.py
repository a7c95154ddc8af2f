"""`node --test`, on an old and a new Node."""

import json

import pytest

from tests.integration.test_reports.support import NEW_TOOLS, changes

pytestmark = pytest.mark.slow

FIX = {"calc.js": "exports.add = (a, b) => a + b;\n"}
FILES = {
    "calc.js": "exports.add = (a, b) => a - b;\n",
    "calc.test.js": """
        const { test } = require("node:test");
        const assert = require("node:assert");
        const { add } = require("./calc.js");
        test("sum", () => assert.equal(add(2, 3), 5));
        test("zero", () => assert.equal(add(2, 0), 2));
        """,
}
KINDS = """
    import { describe, it, test } from "node:test";
    import assert from "node:assert";
    import { spawnSync } from "node:child_process";

    describe("group", () => {
      it("passes", () => {});
      it("fails", () => { throw "no"; });
      it.skip("skips", () => {});
      it.todo("is to do", () => {});
    });
    test("parent", async (t) => { await t.test("child", () => {}); });
    test("sees no probe", () => assert(!process.env.NODE_OPTIONS && !process.env.PYTHONPATH));
    test("inner run", () => {
      const env = { ...process.env, NODE_TEST_CONTEXT: undefined };
      assert.equal(spawnSync("node", ["--test", "inner.js"], { env }).status, 1);
    });
    """
PLAIN = "require('assert').equal(require('./calc.js').add(2, 3), 5);\nprocess.exit(0);\n"


@pytest.fixture(params=["old", "new"])
def project(request, runners):
    runners.env = NEW_TOOLS if request.param == "new" else {}
    return runners


async def test_node_reports_each_outcome_and_no_inner_run(project):
    files = {"a.test.mjs": KINDS, "inner.js": "throw 1", "b.test.js": "process.exit(3)"}
    ran = await project.check_unchanged("node --test", files)

    assert ran.outcomes == {
        "a.test.mjs::group > passes": "passed",
        "a.test.mjs::group > fails": "failed",
        "a.test.mjs::group > skips": "skipped",
        "a.test.mjs::group > is to do": "skipped",
        "a.test.mjs::parent": "passed",
        "a.test.mjs::parent > child": "passed",
        "a.test.mjs::sees no probe": "passed",
        "a.test.mjs::inner run": "passed",
        "b.test.js": "errors",
    }
    assert ran.problem == ""


@pytest.mark.parametrize(
    "script",
    [
        "NODE_OPTIONS='--require ./hello.js' node --test --test-reporter spec",
        "node --test --test-reporter=dot --test-reporter-destination=stdout"
        " --test-reporter=junit --test-reporter-destination=out.xml calc.test.js",
    ],
)
async def test_the_projects_own_options_still_work(project, script):
    manifest = json.dumps({"scripts": {"test": script}})
    files = FILES | FIX | {"package.json": manifest, "hello.js": "console.log('hello')"}
    ran = await project.check_unchanged("npm test", files)

    assert ran.outcomes == {"calc.test.js::sum": "passed", "calc.test.js::zero": "passed"}


@pytest.mark.parametrize(
    ("test", "code"),
    [
        (FILES["calc.test.js"], "process.exit(0)"),
        (FILES["calc.test.js"], "process.reallyExit(0)"),
        (FILES["calc.test.js"], "exports.add = (a, b) => b ? 5 : process.exit(0)"),
        (PLAIN, "process.exit(0)"),
        (PLAIN, "exports.add = () => process.exit(0)"),
    ],
    ids=["at import", "with no handlers", "in a test", "a script's import", "a script's call"],
)
async def test_an_exit_with_0_halfway_is_a_problem_whatever_came_before(project, test, code):
    ran = await project.check("node --test", {"calc.test.js": test, "calc.js": code})

    assert ran.exit.code == 0
    assert "calc.test.js exited before its tests had finished" in ran.problem


async def test_a_fix_is_seen_in_tests_and_in_plain_scripts(project):
    found = await project.compare("node --test", FILES | {"plain.test.js": PLAIN}, FIX)

    assert found == changes(fixed=["calc.test.js::sum", "plain.test.js"], passed_count=3)


async def test_a_file_that_declares_no_test_is_not_a_passing_test(project):
    found = await project.compare("node --test", FILES, {"calc.test.js": "require('node:test')"})

    assert found == changes(
        missing=["calc.test.js::sum", "calc.test.js::zero"], problem="node --test ran no test."
    )


async def test_a_node_that_may_read_no_probe_still_starts(runners):
    ran = await runners.check_unchanged("node --permission -p 1", env=NEW_TOOLS)

    assert (ran.output, ran.report) == ("1\n", None)
