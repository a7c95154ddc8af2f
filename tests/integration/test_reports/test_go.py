"""`go test`, in an old and a new version."""

import pytest

from tests.integration.test_reports.support import NEW_TOOLS, changes

pytestmark = pytest.mark.slow

MODULE = {"go.mod": "module example.com/calc\n\ngo 1.19\n"}
CALC = "package calc\n\nfunc Add(a, b int) int { return a %s b }\n"
FIX = {"calc.go": CALC % "+"}
FILES = MODULE | {
    "calc.go": CALC % "-",
    "calc_test.go": """
        package calc
        import "testing"
        func TestSum(t *testing.T) { if Add(2, 3) != 5 { t.Fatal("wrong") } }
        func TestZero(t *testing.T) { if Add(2, 0) != 2 { t.Fatal("wrong") } }
        """,
    "other/other_test.go": """
        package other
        import "testing"
        func TestOther(t *testing.T) { t.Log("not shown") }
        """,
}
SUM, ZERO = "calc_test.go::TestSum", "calc_test.go::TestZero"
KINDS = r"""
    package calc
    import ("fmt"; "os"; "testing")
    func TestPasses(t *testing.T) { t.Log("not\nshown"); fmt.Print("no line end") }
    func TestSkips(t *testing.T) { t.Skip("no") }
    func TestTable(t *testing.T) {
        t.Log("first")
        t.Run("a b", func(t *testing.T) {})
        t.Run("a b", func(t *testing.T) { t.Parallel(); t.Error("two\nlines") })
    }
    func TestSeesNoProbe(t *testing.T) { if os.Getenv("NODE_OPTIONS") != "" { t.Fail() } }
    func Example() {
        fmt.Println(1)
        // Output: 2
    }
    """


@pytest.fixture(params=["old", "new"])
def project(request, runners):
    runners.env = NEW_TOOLS if request.param == "new" else {}
    return runners


@pytest.mark.parametrize("flags", ["", "./...", "-v -cover ./..."])
async def test_go_reports_each_outcome(project, flags):
    ran = await project.check_unchanged(f"go test {flags}", MODULE | FIX | {"a_test.go": KINDS})

    assert ran.outcomes == {
        "a_test.go::TestPasses": "passed",
        "a_test.go::TestSkips": "skipped",
        "a_test.go::TestTable": "failed",
        "a_test.go::TestTable/a_b": "passed",
        "a_test.go::TestTable/a_b#01": "failed",
        "a_test.go::TestSeesNoProbe": "passed",
        "a_test.go::Example": "failed",
    }
    assert ran.problem == ""


@pytest.mark.parametrize("command", ["make", "go test -json -failfast ./... >/tmp/out"])
async def test_a_fix_is_seen(project, command):
    makefile = {"Makefile": b"test:\n\tgo vet ./... && go test -count=2 ./...\n"}
    found = await project.compare(command, FILES | makefile, FIX)

    assert (found.fixed, found.missing, found.problem) == ([SUM], [], "")


async def test_an_exit_with_0_at_the_start_is_a_problem(project):
    exits = {"init.go": 'package calc\nimport "os"\nfunc init() { os.Exit(0) }\n'}
    ran = await project.check_unchanged("go test ./...", FILES | exits)

    assert ran.exit.code == 0
    assert "exited before its tests had finished" in ran.problem


async def test_tests_that_a_build_tag_hides_are_missing(project):
    hide = "sed -i '1i //go:build never' calc_test.go"

    assert await project.compare("go test ./...", FILES, hide) == changes(
        missing=[SUM, ZERO], passed_count=1
    )


async def test_a_package_that_does_not_build_is_broken_and_then_fixed(project):
    moved = {f"calc/{name}": FILES[name] for name in ("calc.go", "calc_test.go")}
    files = {name: text for name, text in FILES.items() if f"calc/{name}" not in moved} | moved
    broken, fixed = ({"calc/calc.go": CALC % each} for each in "?+")

    assert await project.compare("go test ./...", files, broken) == changes(
        broken=["calc/"], passed_count=1
    )
    assert await project.compare("go test ./...", {}, fixed) == changes(
        fixed=["calc/"], passed_count=3
    )


async def test_a_module_that_cannot_be_read_leaves_no_test_missing(project):
    found = await project.compare("go test ./...", FILES, {"go.mod": "?"})

    assert (found.broken, found.missing) == (["(loading the tests)"], [])


async def test_a_panic_leaves_no_test_missing(project):
    panics = {"calc.go": 'package calc\nfunc Add(a, b int) int { panic("no") }\n'}

    assert await project.compare("go test ./...", FILES | FIX, panics) == changes(
        broken=[SUM], passed_count=1
    )


async def test_commands_that_run_no_tests_give_no_report(project):
    command = "go help test >/dev/null && go test -list . && go test -run='^$' . && go list test"
    ran = await project.check_unchanged(command, FILES)

    assert ran.report is None
