"""Turns what probes/collect.py printed, which is hostile, into a report."""

import zlib

from agent_service.journal.test_report import Invocation, TestReport
from agent_service.verification.reports.junit import Sources, read_junit
from agent_service.verification.reports.probes.limits import MAX_BYTES, MAX_FILES, MAX_SOURCES
from agent_service.verification.reports.records import read_record
from agent_service.verification.reports.suites import Suites, TooManyTestsError


def read_collected(packed: bytes, exit_code: int) -> TestReport | None:
    try:
        invocations = _invocations(_unpack(packed))
    except (TooManyTestsError, _UnreadableError) as error:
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


def _invocations(fields: list[bytes]) -> list[Invocation]:
    sources = Sources(fields[0].decode(errors="replace").split("\n", MAX_SOURCES)[:MAX_SOURCES])
    files = list(zip(fields[1::2], fields[2::2], strict=False))
    suites = Suites()
    invocations = [
        read_record(content.decode(errors="replace"), suites) for path, content in files if not path
    ]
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
