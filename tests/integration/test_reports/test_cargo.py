"""`cargo test`."""

import pytest

from tests.integration.test_reports.support import changes

pytestmark = pytest.mark.slow

MANIFEST = '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2021"\n'
LIBRARY = """
    /// ```
    /// assert_eq!(calc::add(1, 0), 1);
    /// ```
    pub fn add(a: i32, b: i32) -> i32 { %s }
    """
FIX = {"src/lib.rs": "\n\n" + LIBRARY % "a + b"}  # which moves the doctest
FILES = {
    "Cargo.toml": MANIFEST,
    "src/lib.rs": LIBRARY % "a - b",
    "tests/add.rs": """
        #[test] fn sum() { assert_eq!(calc::add(2, 3), 5) }
        #[test] fn zero() { assert_eq!(calc::add(2, 0), 2) }
        """,
}
SUM, ZERO = "tests/add.rs::sum", "tests/add.rs::zero"
KINDS = {
    "Cargo.toml": '[workspace]\nmembers = ["calc"]\nresolver = "2"\n',
    "calc/Cargo.toml": MANIFEST + '[[test]]\nname = "a_script"\nharness = false\n',
    "calc/src/lib.rs": LIBRARY % "a + b" + "#[cfg(test)] mod unit;",
    "calc/src/unit.rs": r"""
        #[test] fn passes() { print!("no line end") }
        #[test] fn fails() { panic!("no") }
        #[test] #[ignore = "slow"] fn skips() {}
        #[test] #[should_panic] fn panics() { panic!() }
        #[test] fn sees_no_probe() { assert!(std::env::var("NODE_OPTIONS").is_err()) }
        """,
    "calc/tests/a_script.rs": "fn main() {}",
    "calc/tests/add.rs": "#[test] fn passes() {}",
}


@pytest.fixture
def project(runners):
    return runners


@pytest.mark.parametrize("flags", ["", "-q", "--color always", "-- --nocapture"])
async def test_cargo_reports_each_outcome(project, flags):
    await project.write(KINDS)
    await project.shell("cargo test --no-run")
    command = f"cd calc && RUST_TEST_THREADS=1 cargo test --no-fail-fast {flags}"

    for ran in await project.check_unchanged(command), await project.check(command):
        assert ran.outcomes == {
            "calc/src/lib.rs::unit::passes": "passed",
            "calc/src/lib.rs::unit::fails": "failed",
            "calc/src/lib.rs::unit::skips": "skipped",
            "calc/src/lib.rs::unit::panics": "passed",
            "calc/src/lib.rs::unit::sees_no_probe": "passed",
            "calc/src/lib.rs::add (doctest)": "passed",
            "calc/tests/add.rs::passes": "passed",
        }
        assert ran.files == {"calc/src/lib.rs", "calc/src/unit.rs", "calc/tests/add.rs"}
        assert ran.problem == ""


async def test_a_fix_that_moves_a_doctest_leaves_nothing_missing(project):
    found = await project.compare("cargo test --no-fail-fast", FILES, FIX)

    assert found == changes(fixed=[SUM], passed_count=3)


async def test_an_exit_with_0_halfway_is_a_problem(project):
    exits = {"src/lib.rs": LIBRARY % "std::process::exit(a + b - a - b)"}
    ran = await project.check("cargo test", FILES | exits)

    assert ran.exit.code == 0
    assert "tests/add.rs exited before its tests had finished" in ran.problem


async def test_tests_that_the_manifest_turns_off_are_missing(project):
    found = await project.compare("cargo test", FILES, "echo 'autotests = false' >>Cargo.toml")

    assert found == changes(missing=[SUM, ZERO], passed_count=1)


async def test_tests_after_the_first_failing_program_are_not_missing(project):
    found = await project.compare("cargo test", FILES | FIX, {"src/lib.rs": LIBRARY % "a - b"})

    assert found == changes(broken=[SUM], passed_count=1)


async def test_code_that_did_not_compile_is_fixed(project):
    found = await project.compare("cargo test", FILES | {"src/lib.rs": ""}, FIX)

    assert found == changes(fixed=["(loading the tests)"], passed_count=3)


async def test_commands_that_run_no_tests_give_no_report(project):
    command = "cargo test --no-run && cargo test -- --list && cargo help test >/dev/null"

    assert (await project.check(command, FILES)).report is None
