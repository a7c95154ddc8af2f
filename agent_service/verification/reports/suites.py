"""Groups single results into the suites of a report."""

from agent_service.journal.test_report import Suite
from agent_service.verification.reports.names import WORKSPACE, clean, in_workspace

OUTCOMES = ("passed", "failed", "skipped", "errors")
MAX_TESTS = 300_000
MAX_SUITES = 50_000


class TooManyTestsError(Exception):
    pass


class Suites:
    """Serves all invocations of one check in turn, so that the limits hold for their sum."""

    def __init__(self) -> None:
        self._current: dict[tuple[str, str], Suite] = {}
        self._test_count = self._suite_count = 0

    def add(self, outcome: str, suite: str, test: str, file: str) -> None:
        if (suite, file) not in self._current:
            name, path = clean(suite.removeprefix(WORKSPACE)), clean(in_workspace(file))
            self._current[suite, file] = Suite(name=name, file=None if path == name else path)
            self._suite_count += 1
        self._test_count += 1
        if self._test_count > MAX_TESTS or self._suite_count > MAX_SUITES:
            raise TooManyTestsError(f"they have over {MAX_TESTS:,} tests or {MAX_SUITES:,} suites")
        getattr(self._current[suite, file], outcome).append(clean(test))

    def take(self) -> list[Suite]:
        """Those that were added since the last call."""
        taken, self._current = list(self._current.values()), {}
        return taken
