"""The comparison of two reports, and its description."""

from hypothesis import given
from hypothesis import strategies as st

from agent_service.journal.test_report import Invocation, Suite, TestReport
from agent_service.verification.reports.comparison import compare, describe
from workcell.agent.v1 import TestChanges as Changes


def nothing(path):
    return False


def run(name="t.py", ending="complete", **outcomes):
    return Invocation(runner="pytest", ending=ending, suites=[Suite(name=name, **outcomes)])


def report(*invocations, exit_code=0):
    return TestReport(exit_code=exit_code, invocations=list(invocations))


names = st.lists(st.text("ab1[] /", min_size=1, max_size=4), max_size=6)
varying = st.one_of(
    st.uuids().map("finds user {}".format),
    st.integers().map("adds {} to it".format),
    st.floats(0, 1).map("rounds {}".format),
    st.datetimes().map(lambda moment: f"expires at {moment.isoformat()}"),
    st.integers(1 << 40, 1 << 47).map("equals <Cart at {:#x}>".format),
    st.text(max_size=8).filter(str.isprintable).map("test_parse[{}]".format),
    st.text("abcXYZ", min_size=1).map("TestParse/{}".format),
)


@given(names, names, names, st.randoms())
def test_the_same_results_in_any_order_change_nothing(passed, failed, skipped, random):
    outcomes = {"passed": ["one", *passed], "failed": failed, "skipped": skipped}
    shuffled = {key: random.sample(each, len(each)) for key, each in outcomes.items()}
    found = compare(report(run(**outcomes)), report(run(**shuffled)), nothing)

    assert found == Changes(
        still_failing=sorted({f"t.py::{name}" for name in failed}), passed_count=len(passed) + 1
    )


@given(names.filter(bool), st.data())
def test_any_test_that_goes_is_missing_unless_its_file_is_editable(passed, data):
    left = [*passed]
    gone = left.pop(data.draw(st.integers(0, len(left) - 1)))
    before, after = report(run(passed=passed)), report(run(passed=left, skipped=[gone]))

    assert compare(before, after, nothing).missing == [f"t.py::{gone}"]
    assert compare(before, after, "t.py".__eq__).missing == []


@given(varying, varying)
def test_a_name_that_varies_is_missing_only_if_one_of_another_kind_takes_its_place(old, new):
    found = compare(report(run(passed=[old])), report(run(passed=[new])), nothing)

    assert bool(found.missing) == (old[:5] != new[:5])


def test_a_renamed_test_is_missing_even_if_only_its_number_differs():
    found = compare(report(run(passed=["test_1"])), report(run(passed=["test_2"])), nothing)

    assert found.missing == ["t.py::test_1"]


def test_one_of_two_runs_of_the_same_tests_may_not_go():
    once = run(passed=["a"])

    assert compare(report(once, once), report(once), nothing).missing == ["t.py::a"]


def test_a_failure_that_passes_when_the_check_tries_again_is_no_change():
    once, retried = report(run(passed=["a"])), report(run(failed=["a"]), run(passed=["a"]))

    assert compare(once, retried, nothing) == Changes(passed_count=1)
    assert compare(retried, once, nothing).missing == []


def test_a_failure_in_a_folder_that_did_not_load_before_is_not_new():
    before = report(run("pkg/", "stopped", errors=[""]), exit_code=1)
    after = report(run("pkg/a_test.go", failed=["TestA"]), exit_code=1)

    assert compare(before, after, nothing) == Changes(
        fixed=["pkg/"], still_failing=["pkg/a_test.go::TestA"]
    )


def test_a_file_that_did_not_load_before_may_not_just_go():
    other = run("other.py", passed=["a"])

    assert compare(report(run(errors=[""]), other), report(other), nothing).missing == ["t.py"]


def test_reports_that_were_always_past_the_limits_leave_the_exit_code_to_decide():
    unreadable = TestReport(exit_code=0, unreadable="they are larger than 64 MiB")

    assert compare(unreadable, unreadable, nothing) is None
    assert "64 MiB" in compare(report(run(passed=["a"])), unreadable, nothing).problem


def test_the_model_is_told_what_it_broke_first_and_long_lists_are_cut():
    old = [f"test_old_{number}" for number in range(500)]
    before = report(run(passed=["a", "b"], failed=["c", *old]), exit_code=1)
    after = report(run(passed=["c"], failed=["a", *old]), exit_code=1)
    text = describe(compare(before, after, nothing))

    assert text.startswith(
        "Failing now, and not before (1):\n  t.py::a\n"
        "Ran before, and now missing or skipped, which fails the check (1):\n  t.py::b\n"
        "Failed before your change too (200 or more):\n"
    )
    assert text.endswith("or more others\nFixed (1):\n  t.py::c\n1 test passes.")
    assert len(text) < 3000
