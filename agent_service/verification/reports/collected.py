"""Turns what probes/collect.py printed, which is hostile, into a report."""

import io
import zlib

from agent_service.isolation import TooCostlyError, run_isolated
from agent_service.journal.test_report import Invocation, TestReport
from agent_service.verification.reports.junit import Sources, read_junit
from agent_service.verification.reports.probes.limits import MAX_BYTES, MAX_FILES, MAX_SOURCES
from agent_service.verification.reports.suites import (
    OUTCOMES,
    Suites,
    TooManyTestsError,
    clean,
)

RUNNERS = ("pytest", "unittest", "node --test", "jest", "vitest", "mocha", "go test", "cargo test")
MAX_CPU_SECONDS = 30


def read_collected(packed: bytes, exit_code: int, workdir: str) -> TestReport | None:
    try:
        fields = _unpack(packed)
        if not any(fields[1::2]):  # Only JUnit files have paths.
            return _report(fields, exit_code, workdir)
        # With a namespace or a DTD, 200 kB of XML can take its parser a gigabyte.
        return run_isolated(MAX_CPU_SECONDS, _report, fields, exit_code, workdir)
    except _UnreadableError as error:
        return TestReport(exit_code=exit_code, unreadable=str(error))
    except TooCostlyError:
        return TestReport(exit_code=exit_code, unreadable="they take too much time or memory")


def _report(fields: list[bytes], exit_code: int, workdir: str) -> TestReport | None:
    try:
        invocations = _invocations(fields, workdir)
    except TooManyTestsError as error:
        return TestReport(exit_code=exit_code, unreadable=str(error))
    return TestReport(exit_code=exit_code, invocations=invocations) if invocations else None


class _UnreadableError(Exception):
    pass


def _unpack(packed: bytes) -> list[bytes]:
    """Gives the fields, which zero bytes separate."""
    inflater = zlib.decompressobj()
    try:
        content = inflater.decompress(packed, MAX_BYTES + 1)
    except zlib.error:
        raise _UnreadableError("they are damaged") from None
    if len(content) > MAX_BYTES:
        raise _UnreadableError(f"they are larger than {MAX_BYTES >> 20} MiB")
    if not inflater.eof:
        raise _UnreadableError("they are damaged")
    fields = content.split(b"\0", 2 * MAX_FILES + 1)
    if len(fields) > 2 * MAX_FILES + 1:
        raise _UnreadableError(f"they are in more than {MAX_FILES:,} files")
    return fields


def _invocations(fields: list[bytes], workdir: str) -> list[Invocation]:
    paths = fields[0].decode(errors="replace").split("\n", MAX_SOURCES)[:MAX_SOURCES]
    sources = Sources(paths, workdir)
    files = list(zip(fields[1::2], fields[2::2], strict=False))
    suites = Suites(workdir)
    invocations = [_read_record(content, suites) for path, content in files if not path]
    known = _names(invocations)
    for path, content in files:
        if path:
            junit = read_junit(path.decode(errors="replace"), content, sources, suites)
            # `go test -v | go-junit-report` tells of the same tests again.
            if not (known and _names([junit]) <= known):
                invocations.append(junit)
    return invocations


def _names(invocations: list[Invocation]) -> set[str]:
    suites = (suite for invocation in invocations for suite in invocation.suites)
    return {name for suite in suites for name in (*suite.passed, *suite.failed, *suite.skipped)}


def _read_record(content: bytes, suites: Suites) -> Invocation:
    """Of one invocation of a runner. probes/record.py has the format."""
    runner, ending = "A test runner", ""
    running: dict[str, None] = {}
    for line in io.BytesIO(content):
        if not line.endswith(b"\n"):
            break
        match line[:-1].decode(errors="replace").split("\t", 4):
            case [outcome, suite, test, file] if outcome in OUTCOMES:
                suites.add(outcome, suite, test, file)
            case ["start", name] if name in RUNNERS:
                runner = name
            case ["enter", part]:
                running[part] = None
            case ["leave", part]:
                running.pop(part, None)
            case ["end", how] if ending != "stopped":
                ending = how

    invocation = Invocation(runner=runner, suites=suites.take())
    failing = {suite.name for suite in invocation.suites if suite.failed or suite.errors}
    # A part that crashed is among the failures already.
    parts = [clean(part.removeprefix(f"{suites.workdir}/")) for part in running]
    if early_exits := [part for part in parts if part not in failing]:
        invocation.cause = f"{early_exits[0] or './'} exited before its tests had finished"
    elif ending == "complete" and not parts:
        invocation.ending = "complete"
    elif ending and failing:
        invocation.ending = "stopped"
    elif ending:
        invocation.cause = "it stopped before all of its tests had run, though none had failed"
    return invocation
