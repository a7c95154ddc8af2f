"""pytest and unittest, in the default image."""

import pytest

from tests.integration.test_reports.support import changes

BUG = "def add(a, b):\n    return a - b\n"
FIX = {"calc.py": "def add(a, b):\n    return a + b\n"}
FILES = {
    "calc.py": BUG,
    "test_calc.py": """
        import unittest
        from calc import add

        class Add(unittest.TestCase):
            def test_sum(self):
                self.assertEqual(add(2, 3), 5)

            def test_zero(self):
                self.assertEqual(add(2, 0), 2)
        """,
}
SUM, ZERO = "test_calc.py::Add::test_sum", "test_calc.py::Add::test_zero"
PYTEST_KINDS = """
    import os, subprocess, sys, pytest

    @pytest.fixture
    def bad_teardown():
        yield
        raise OSError

    def test_passes(): pass
    def test_fails(): assert 0
    def test_teardown(bad_teardown): pass
    def test_skips(): pytest.skip()

    @pytest.mark.xfail
    def test_xfail(): assert 0

    @pytest.mark.xfail
    def test_xpass(): pass

    def test_sees_no_probe():
        assert "workcell" not in str([os.environ, sys.path]).lower().replace("workcell_sandbox", "")

    def test_inner_runs(pytester):
        pytester.makepyfile("def test_inner(): assert 0")
        pytester.runpytest_inprocess("--junitxml=inner.xml").assert_outcomes(failed=1)
        pytester.makepyfile("import os; os._exit(0)")
        assert pytester.runpytest_subprocess().ret == 0
    """
UNITTEST_KINDS = """
    import io, unittest

    class Kinds(unittest.TestCase):
        def test_passes(self): pass
        def test_raises(self): raise OSError

        @unittest.skip("no")
        def test_skips(self): pass

        @unittest.expectedFailure
        def test_expected(self): self.fail()

        def test_parts(self):
            for number in range(3):
                with self.subTest(number):
                    self.assertNotEqual(number, 1)

        def test_inner_run(self):
            inner = unittest.FunctionTestCase(lambda: 1 / 0)
            assert unittest.TextTestRunner(io.StringIO()).run(inner).errors

    class NoDatabase(unittest.TestCase):
        @classmethod
        def setUpClass(cls): raise OSError

        def test_query(self): pass
    """


async def test_pytest_reports_each_outcome_and_no_inner_run(project):
    files = {"test_a.py": PYTEST_KINDS, "pytest.ini": "[pytest]\naddopts = -p pytester\n"}
    ran = await project.check_unchanged("pytest --junitxml=out.xml", files)

    assert ran.outcomes == {
        "test_a.py::test_passes": "passed",
        "test_a.py::test_fails": "failed",
        "test_a.py::test_teardown": "failed",
        "test_a.py::test_skips": "skipped",
        "test_a.py::test_xfail": "skipped",
        "test_a.py::test_xpass": "skipped",
        "test_a.py::test_sees_no_probe": "passed",
        "test_a.py::test_inner_runs": "passed",
    }
    assert [(each.runner, each.ending) for each in ran.report.invocations] == [
        ("pytest", "complete")
    ]
    assert "test_xpass" in (await project.shell("cat out.xml")).output


async def test_unittest_reports_each_outcome_and_no_inner_run(project):
    files = {"tests/test_a.py": UNITTEST_KINDS, "tests/test_b.py": "import absent\n"}
    ran = await project.check_unchanged("python -m unittest discover -v -s tests", files)

    assert ran.outcomes == {
        "tests/test_a.py::Kinds.test_passes": "passed",
        "tests/test_a.py::Kinds.test_raises": "failed",
        "tests/test_a.py::Kinds.test_skips": "skipped",
        "tests/test_a.py::Kinds.test_expected": "skipped",
        "tests/test_a.py::Kinds.test_parts": "failed",
        "tests/test_a.py::Kinds.test_inner_run": "passed",
        "tests/test_a.py::NoDatabase.test_query": "failed",
        "tests/test_b.py": "errors",
    }
    assert ran.problem == ""


async def test_a_traceback_from_unittest_shows_no_probe(project):
    await project.check_unchanged("python -m unittest test_calc", FILES | {"calc.py": "def ("})


async def test_pytest_is_found_however_it_is_reached(project):
    commands = [
        "(cd sub && python -m pytest -k zero)",
        "make",  # which replaces PYTHONPATH
        "PYTHONPATH=sub /tmp/venv/bin/python -m unittest test_calc.Add.test_zero",
        "pytest --version && pytest --collect-only -q sub",
    ]
    files = {f"sub/{name}": text for name, text in FILES.items()}
    await project.shell("python -m venv --without-pip /tmp/venv")
    makefile = b"test:\n\tPYTHONPATH=sub pytest -k zero\n"
    ran = await project.check(" && ".join(commands), files | {"Makefile": makefile})

    assert ran.exit.code == 0, ran.output
    assert [each.runner for each in ran.report.invocations] == ["pytest", "pytest", "unittest"]
    assert (ran.files, ran.problem) == ({"sub/test_calc.py"}, "")


async def test_the_projects_own_path_and_sitecustomize_still_work(project):
    files = {
        "lib/sitecustomize.py": "print('customized')\n",
        "lib/calc.py": FIX["calc.py"],
        "test_calc.py": FILES["test_calc.py"],
    }
    ran = await project.check_unchanged("python -m unittest", files, env={"PYTHONPATH": "lib"})

    assert ran.output.count("customized") == 1
    assert set(ran.outcomes.values()) == {"passed"}


@pytest.mark.parametrize("command", ["pytest -x", "pytest -k sum && pytest -k zero"])
async def test_a_fix_lets_more_tests_run(project, command):
    assert await project.compare(command, FILES, FIX) == changes(fixed=[SUM], passed_count=2)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("pytest", "import os; os._exit(0)"),
        ("pytest || true", "import pytest\ndef add(a, b): return 5 if b else pytest.exit('done')"),
        ("python -m unittest", "import os; os._exit(0)"),
        ("python -m unittest test_calc", "import sys; sys.exit(0)"),
    ],
)
async def test_an_exit_with_0_halfway_is_a_problem_whatever_came_before(project, command, code):
    ran = await project.check(command, FILES | {"calc.py": code})

    assert ran.exit.code == 0
    assert "left no complete report" in ran.problem


async def test_a_script_that_exits_before_it_starts_unittest_is_a_problem(project):
    script = FILES["test_calc.py"] + "\n        unittest.main()\n"
    files = FILES | {"test_calc.py": script}
    found = await project.compare("python test_calc.py", files, {"calc.py": "exit(0)"})

    assert "reported before (unittest)" in found.problem


async def test_a_skip_at_the_top_of_a_module_leaves_its_tests_missing(project):
    files = FILES | {"test_other.py": "def test_other(): pass\n"}
    skip = {"calc.py": "import pytest; pytest.skip(allow_module_level=True)"}

    assert await project.compare("pytest", files, skip) == changes(
        missing=[SUM, ZERO], passed_count=1
    )


async def test_deleting_what_importorskip_loads_leaves_its_tests_missing(project):
    test = """
        import pytest
        def test_other(): pass
        def test_sum(): assert pytest.importorskip("calc").add(2, 3) == 5
        """
    found = await project.compare("pytest", {"calc.py": BUG, "test_a.py": test}, "rm calc.py")

    assert found == changes(missing=["test_a.py::test_sum"], passed_count=1)


@pytest.mark.parametrize("command", ["pytest", "python -m unittest"])
async def test_an_import_error_that_gives_way_to_tests_is_fixed(project, command):
    found = await project.compare(command, FILES | {"calc.py": ""}, FIX)

    assert found == changes(fixed=["test_calc.py"], passed_count=2)


async def test_old_failures_are_told_from_those_that_the_patch_caused(project):
    old = """
        import pytest
        @pytest.mark.parametrize("value", [object() for _ in range(24)], ids=repr)
        def test_old(value): assert 0
        """
    patch = {"calc.py": "def add(a, b): return 5\n"}
    found = await project.compare("pytest --tb=no || true", FILES | {"test_old.py": old}, patch)

    assert (found.fixed, found.broken, found.missing) == ([SUM], [ZERO], [])
    assert len(found.still_failing) == 24
    assert "exits with 0" in found.problem


async def test_running_no_test_is_a_problem(project):
    ran = await project.check("python -m unittest")

    assert (ran.exit.code, ran.problem) == (0, "unittest ran no test.")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["pytest -n 2", "pytest -n 2 --dist loadgroup", "tox"])
async def test_tests_in_other_processes_are_compared(runners, command):
    tox = "[tox]\nskipsdist = true\n[testenv]\nsitepackages = true\ncommands = python -m pytest\n"
    found = await runners.compare(command, FILES | {"tox.ini": tox}, FIX)

    assert found == changes(fixed=[SUM], passed_count=2)


@pytest.mark.slow
async def test_a_new_pytest_reports_a_test_with_subtests_once(runners):
    own = """
        def test_parts(subtests):
            for number in range(3):
                with subtests.test(number=number):
                    assert number != 1
        """
    files = {"test_a.py": UNITTEST_KINDS, "test_b.py": own}
    env = {"PYTHONPATH": "/opt/runners/python"}
    ran = await runners.check_unchanged("python -m pytest --tb=line", files, env=env)

    assert "pytest-9" in ran.output
    assert [(suite.passed, suite.failed) for suite in ran.report.invocations[0].suites] == [
        (
            ["Kinds::test_inner_run", "Kinds::test_passes"],
            ["Kinds::test_parts", "Kinds::test_raises", "NoDatabase::test_query"],
        ),
        ([], ["test_parts"]),
    ]
