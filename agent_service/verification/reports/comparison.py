"""Compares two runs of a check, test by test, and says what changed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from agent_service.journal.test_report import Invocation, Suite, TestReport
from agent_service.verification.reports.junit import RUNNER as JUNIT
from agent_service.verification.reports.suites import full_name, shape, suite_shape
from workcell.agent import v1 as pb

MAX_LISTED = 200
MAX_CHARS_IN_A_LIST = 2500

Key = tuple[str, str]
"""A suite's name and a test's."""


@dataclass(slots=True)
class _Tally:
    """The results of all tests with one name."""

    files: tuple[str, ...] = ()
    passed: int = 0
    failed: int = 0
    most_at_once: int = 0
    """The most that ran in one invocation."""
    passed_last: bool = False
    """Whether all passed in the last invocation that ran any."""

    @property
    def expected(self) -> int:
        """How many must run again. A failure that the check retried needs no second run."""
        return max(self.passed, self.most_at_once)


def compare(
    before: TestReport | None, after: TestReport | None, may_go: Callable[[str], bool]
) -> pb.TestChanges | None:
    """`may_go(path)` says whether a file's tests may be removed, renamed or skipped."""
    if after is None:
        if before is None or not before.invocations:
            return None
        runners = " and ".join(dict.fromkeys(each.runner for each in before.invocations))
        return pb.TestChanges(
            problem=f"The check's tests were reported before ({runners}), and now no test runner "
            "reported any."
        )

    if before and before.unreadable and after.unreadable:
        return None  # The project is past the limits, whatever the patch does.

    comparison = _Comparison(before or TestReport(exit_code=0), after, may_go)
    problem = _problem(after)
    if not problem and before and after.exit_code == 0 and comparison.regressions:
        problem = "The check exits with 0, but tests fail in it that did not fail before."
    return pb.TestChanges(
        fixed=_listed(comparison.fixed),
        broken=_listed(comparison.broken),
        still_failing=_listed(comparison.still_failing),
        missing=_listed(comparison.missing),
        passed_count=sum(len(suite.passed) for suite in _suites(after)),
        problem=problem,
    )


class _Comparison:
    def __init__(self, before: TestReport, after: TestReport, may_go: Callable[[str], bool]):
        self.fixed: list[Key] = []
        self.broken: list[Key] = []
        self.still_failing: list[Key] = []
        self.missing: list[Key] = []
        self.regressions = 0
        """How many of `broken` are known not to have failed before."""

        self._may_go = may_go
        self._before_was_whole = all(each.ending == "complete" for each in before.invocations)
        self._old_errors, self._new_errors = _errors(before), _errors(after)
        self._unloaded_before = {suite for suite, hook in self._old_errors if not hook}
        self._erring_now = {suite for suite, _ in self._new_errors}
        self._fails = after.exit_code != 0
        self._cut_short = len(after.invocations) < len(before.invocations) or any(
            each.ending != "complete" for each in after.invocations
        )

        old, new = _tallies(before), _tallies(after)
        ran = {suite for (suite, _), now in new.items() if now.most_at_once}
        for key, was, now in _pairs(old, new):
            # A plain script is one test with no name, until it is given real ones.
            if now or key[1] or key[0] not in ran:
                self._compare_test(key, was, now)
        self._compare_errors(ran)

    def _compare_test(self, key: Key, was: _Tally | None, now: _Tally | None) -> None:
        if was and (now.passed + now.failed if now else 0) < was.expected:
            self._note_gone(key, was.files)
        elif was and now and now.failed < was.failed and now.passed > was.passed:
            self.fixed.append(key)
        if not now or not now.failed:
            return
        if was and now.passed_last and now.passed >= was.passed and not was.failed:
            return  # It passed when the check tried again.
        if (was.failed >= now.failed) if was else self._was_unloaded(key[0]):
            self.still_failing.append(key)
        else:
            self.broken.append(key)
            self.regressions += bool(was) or self._before_was_whole

    def _was_unloaded(self, suite: str) -> bool:
        return not self._unloaded_before.isdisjoint(_with_folders(suite))

    def _compare_errors(self, ran: set[str]) -> None:
        erred = {suite for suite, _ in self._old_errors}
        ran = {name for suite in ran for name in _with_folders(suite) if name in erred}
        for key, file in self._old_errors.items():
            if key in self._new_errors:
                self.still_failing.append(key)
            elif key[0] in ran:
                self.fixed.append(key)
            else:
                self._note_gone(key, (file,))
        for key in self._new_errors:
            if key not in self._old_errors:
                self.broken.append(key)
                self.regressions += self._before_was_whole

    def _note_gone(self, key: Key, files: tuple[str, ...]) -> None:
        # A check that fails anyway may not have got as far as this test.
        unreached = self._fails and (self._cut_short or key[0] in self._erring_now)
        if not unreached and not all(map(self._may_go, files)):
            self.missing.append(key)


def _with_folders(suite: str) -> list[str]:
    """The names under which an error may concern this suite."""
    suite = suite_shape(suite)
    return ["", *(suite[: i + 1] for i, c in enumerate(suite) if c == "/"), suite]


def _suites(report: TestReport) -> Iterator[Suite]:
    return (suite for invocation in report.invocations for suite in invocation.suites)


def _errors(report: TestReport) -> dict[Key, str]:
    """With the file of each."""
    return {
        (suite_shape(suite.name), name): suite.path
        for suite in _suites(report)
        for name in suite.errors
    }


def _tallies(report: TestReport) -> dict[Key, _Tally]:
    """A skipped test has a tally too, of zeros."""
    tallies: defaultdict[Key, _Tally] = defaultdict(_Tally)
    for invocation in report.invocations:
        passed, failed = Counter[Key](), Counter[Key]()
        for suite in invocation.suites:
            passed.update((suite.name, name) for name in suite.passed)
            failed.update((suite.name, name) for name in suite.failed)
            for name in (*suite.passed, *suite.failed, *suite.skipped):
                tally = tallies[suite.name, name]
                if suite.path not in tally.files[-MAX_LISTED:]:
                    tally.files = (*tally.files[-MAX_LISTED:], suite.path)
        for key, count in (passed + failed).items():
            tally = tallies[key]
            tally.passed += passed[key]
            tally.failed += failed[key]
            tally.most_at_once = max(tally.most_at_once, count)
            tally.passed_last = not failed[key]
    return tallies


def _pairs(
    old: dict[Key, _Tally], new: dict[Key, _Tally]
) -> Iterator[tuple[Key, _Tally | None, _Tally | None]]:
    """Pairs tests by name, and those that are left over by the shape of their names."""
    groups: defaultdict[Key, tuple[list[Key], list[Key]]] = defaultdict(lambda: ([], []))
    for side, (tallies, others) in enumerate([(old, new), (new, old)]):
        for key, tally in tallies.items():
            if key not in others and tally.most_at_once:
                groups[suite_shape(key[0]), shape(key[1])][side].append(key)
    for key, was in old.items():
        if key in new:
            yield key, was, new[key]
    for gone, come in groups.values():
        # Failures pair with failures, so that a varying name alone breaks nothing.
        gone.sort(key=lambda key: not old[key].failed)
        come.sort(key=lambda key: not new[key].failed)
        for old_key, new_key in zip(gone, come, strict=False):
            yield new_key, old[old_key], new[new_key]
        yield from ((key, old[key], None) for key in gone[len(come) :])
        yield from ((key, None, new[key]) for key in come[len(gone) :])


def _problem(report: TestReport) -> str:
    if report.unreadable:
        return f"The test reports could not be read: {report.unreadable}."
    by_runner: defaultdict[str, list[Invocation]] = defaultdict(list)
    for invocation in report.invocations:
        by_runner[invocation.runner].append(invocation)
        if invocation.ending == "incomplete":
            cause = invocation.cause or "it exited or was killed before its tests had finished"
            if invocation.runner == JUNIT:
                return f"A JUnit report is incomplete: {cause}."
            return f"{invocation.runner} started and left no complete report: {cause}."
    # One package of several may well have no tests, so a runner's invocations count together.
    for runner, invocations in by_runner.items():
        if not any(suite.passed or suite.failed for each in invocations for suite in each.suites):
            if runner == JUNIT:
                return "The check's JUnit reports have no test that ran."
            return f"{runner} ran no test."
    return ""


def _listed(keys: list[Key]) -> list[str]:
    return [full_name(*key) for key in sorted(keys)[:MAX_LISTED]]


def describe(changes: pb.TestChanges) -> str:
    lists = [
        ("Failing now, and not before", changes.broken),
        ("Ran before, and now missing or skipped, which fails the check", changes.missing),
        ("Failed before your change too", changes.still_failing),
        ("Fixed", changes.fixed),
    ]
    count = changes.passed_count
    passing = "1 test passes." if count == 1 else f"{count:,} tests pass."
    parts = [changes.problem, *(_list(title, names) for title, names in lists if names), passing]
    return "\n".join(filter(None, parts))


def _list(title: str, names: Sequence[str]) -> str:
    or_more = " or more" if len(names) >= MAX_LISTED else ""
    lines, room = [f"{title} ({len(names)}{or_more}):"], MAX_CHARS_IN_A_LIST
    for shown, name in enumerate(names):
        room -= len(line := f"  {name}") + 1
        if room < 0:
            lines.append(f"  and {len(names) - shown}{or_more} others")
            break
        lines.append(line)
    return "\n".join(lines)
