"""Turns single results into the suites of a report, under names that are safe to store and show."""

import hashlib
import posixpath
import re

from agent_service.journal.test_report import Suite

OUTCOMES = ("passed", "failed", "skipped", "errors")
MAX_TESTS = 300_000
MAX_SUITES = 50_000
MAX_NAME_CHARS = 300
_DIGEST_CHARS = 12

# The first alternative that matches wins, so the more particular ones come first.
_VARYING = re.compile(
    r"""
      \[.*                                                  # parameters, as pytest writes them
    | /tmp/[^\s/:'")]*(?:/pytest-\d+)?                      # a temporary file or folder
    | \btmp[a-z0-9_]{8}\b
    | \b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),?\ (?:\d+\ )?[A-Z][a-z]{2}\b  # the words of a date
    | 0x[0-9a-fA-F]+ | @[0-9a-f]{4,8}\b                     # an address, and Java's identity hash
    | [0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}  # a UUID
    | (?<![a-zA-Z0-9])(?=[a-f]*\d)[0-9a-f]{7,}(?![a-zA-Z0-9])
    | \d{4}-\d\d-\d\d(?:[T_\ ][\d:.]+)?
    | -?(?<!\w)\d+(?:\.\d+)?(?:e-?\d+)?                     # a number, but not that of `test_2`
    | \d{5,}
    """,
    re.VERBOSE,
)
_GO_SUBTEST = re.compile(r"(?:Test|Fuzz)\w*/(?=\S*$)")
_DIGEST = re.compile(rf"…[0-9a-f]{{{_DIGEST_CHARS}}}$")


class TooManyTestsError(Exception):
    pass


class Suites:
    """Serves all invocations of one check in turn, so that the limits hold for their sum."""

    def __init__(self, workdir: str) -> None:
        self.workdir = workdir
        self._current: dict[tuple[str, str], Suite] = {}
        self._test_count = self._suite_count = 0

    def add(self, outcome: str, suite: str, test: str, file: str) -> None:
        if (suite, file) not in self._current:
            name = clean(suite.removeprefix(f"{self.workdir}/"))
            path = clean(in_workspace(file, self.workdir))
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


def clean(name: str) -> str:
    """Escapes what a terminal or a database would act on. A long name ends in a digest."""
    if len(name) > MAX_NAME_CHARS:
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_DIGEST_CHARS]
        name = f"{name[: MAX_NAME_CHARS - _DIGEST_CHARS - 1]}…{digest}"
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def shape(name: str) -> str:
    """What is left of a name without the parts that may differ from one run to the next."""
    if parent := _GO_SUBTEST.match(name):  # Go's form of parameters
        return parent[0]
    if _DIGEST.search(name):  # Where it was cut depends on the length of those parts.
        return _VARYING.sub("*", name)[: MAX_NAME_CHARS // 10]
    return _VARYING.sub("*", name)


def suite_shape(name: str) -> str:
    """A suite's name varies only if the check copies its tests to a temporary folder."""
    return shape(name) if name.startswith("/") else name


def in_workspace(path: str, workdir: str) -> str:
    """The path from the workspace, or "" if it is elsewhere."""
    path = posixpath.normpath(posixpath.join(workdir, path))
    return path.removeprefix(f"{workdir}/") if path.startswith(f"{workdir}/") else ""


def full_name(suite: str, test: str) -> str:
    return "::".join(filter(None, [suite, test])) or "(loading the tests)"
