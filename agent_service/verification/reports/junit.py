"""Reads a JUnit XML file, whose bytes are hostile."""

import io
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import iterparse
from junitparser import TestCase

from agent_service.journal.test_report import Invocation
from agent_service.verification.reports.suites import Suites, clean, in_workspace

RUNNER = "JUnit XML"
MAX_DEPTH = 100
MAX_ELEMENTS_IN_A_TEST = 10_000
_MAX_CLASS_CHARS = 1000
_MAX_CANDIDATES = 100
# GoogleTest and CTest mark a disabled test with an attribute, and not with <skipped>.
_NOT_RUN = ("notrun", "disabled", "skipped")
# What JUnit 4, Gradle and Surefire call the failure of a whole class.
_CLASS_FAILURES = ("", "initializationError", "classMethod", "executionError")


class Sources:
    """Finds the file of a class, such as com.shop.CartTest, among the workspace's files."""

    def __init__(self, paths: Iterable[str], workdir: str) -> None:
        self._workdir = workdir
        self._by_stem: defaultdict[str, list[str]] = defaultdict(list)
        self._found: dict[tuple[str, str], str] = {}
        for path in paths:
            self._by_stem[_stem(path)].append(path)

    def find(self, name: str, report: str) -> str:
        if (name, report) not in self._found:
            self._found[name, report] = self._search(name[:_MAX_CLASS_CHARS], report)
        return self._found[name, report]

    def _search(self, name: str, report: str) -> str:
        def nearness(path: str) -> int:
            return len(posixpath.commonprefix([path, in_workspace(report, self._workdir)]))

        def candidates(stem: str) -> list[str]:
            return self._by_stem.get(stem, [])[:_MAX_CANDIDATES]

        path = "/" + in_workspace(name, self._workdir)
        if named := [each for each in candidates(_stem(name)) if f"/{each}".endswith(path)]:
            return max(named, key=nearness)
        words = re.split(r"[./\\$+:]+", name)
        for word in reversed(words):  # The last words may name classes within the file.
            if found := candidates(word):
                return max(found, key=lambda p: (len({*p.split("/")} & {*words}), nearness(p)))
        return ""


def read_junit(path: str, content: bytes, sources: Sources, suites: Suites) -> Invocation:
    invocation = Invocation(runner=RUNNER, ending="complete")
    try:
        for element, parent in _cases(content):
            case = TestCase.fromelem(element)  # type: ignore[no-untyped-call]
            suite, name = case.classname or parent.get("name", ""), case.name or ""
            file = element.get("file") or parent.get("file") or parent.get("filepath")
            file = sources.find(file or suite, path) or file or ""
            if case.is_failure or case.is_error:
                if any(result.message == "collection failure" for result in case.result):  # pytest
                    suites.add("errors", "", name, sources.find(name, path))
                elif name in (*_CLASS_FAILURES, suite):
                    suites.add("errors", suite, "", file)
                else:
                    suites.add("failed", suite, name, file)
            else:
                skipped = case.is_skipped or element.get("status") in _NOT_RUN
                suites.add("skipped" if skipped else "passed", suite, name, file)
    except (ParseError, ValueError, LookupError) as error:  # The last is for an unknown encoding.
        invocation.ending = "incomplete"
        shown = in_workspace(path, suites.workdir) or path
        invocation.cause = clean(f"{shown} can't be read ({error})")
    invocation.suites = suites.take()
    return invocation


def _cases(content: bytes) -> Iterator[tuple[Element, Element]]:
    """Each test with its parent. Only one test at a time is in memory."""
    parents: list[Element] = []
    open_cases = held = 0
    for event, element in iterparse(io.BytesIO(content), ("start", "end")):
        element.tag = element.tag.rpartition("}")[2]
        is_case = element.tag == "testcase"
        if event == "start":
            parents.append(element)
            open_cases += is_case
            held = held + 1 if open_cases else 0
            if len(parents) > MAX_DEPTH or held > MAX_ELEMENTS_IN_A_TEST:
                raise ValueError("it is nested too deeply, or one test has too many elements")
            continue
        parents.pop()
        open_cases -= is_case
        if parents and not open_cases:
            if is_case:
                yield element, parents[-1]
            held = 0
            del parents[-1][:]


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]
