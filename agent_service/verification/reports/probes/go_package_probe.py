"""Runs one Go package's test program, and reads the lines from which `go test -json` is made.

They are printed only under -test.v, so without that flag the output is made short again.
"""

import glob
import os
import re
from collections import defaultdict

from .record import Record
from .relay import exit_like, relay

_DECLARATION = re.compile(r"^func\s+((?:Test|Example|Fuzz)\w*)\s*\(", re.M)
# What a test printed last may have no line end. \x16 marks these lines under -json.
_EVENT = re.compile(rb"\x16?=== (RUN|PAUSE|CONT|NAME|ATTR) +(\S*).*\n")
_RESULT = re.compile(rb"\x16?((?:    )*)--- (PASS|FAIL|SKIP): (\S+) \(\d+\.\d+s\)\n")
_LOG = re.compile(rb"    \S+:\d+: ")
_LOG_CONTINUES = b" " * 8
_OUTCOMES = {b"PASS": "passed", b"FAIL": "failed", b"SKIP": "skipped"}


def main(record_path: str, program: str, *flags: str) -> int:
    verbosity = [flag for flag in flags if flag.partition("=")[0] == "-test.v"]
    is_verbose = bool(verbosity) and verbosity[-1] != "-test.v=false"
    if not is_verbose:
        flags = ("-test.v=true", *(flag for flag in flags if flag not in verbosity))
    package, short = _Package(Record(record_path)), _ShortOutput()

    def read(line: bytes) -> bytes:
        package.read(line)
        return line if is_verbose else short.convert(line)

    code = relay([program, *flags], read)
    package.finish(code, fails_fast="-test.failfast=true" in flags)
    return exit_like(code)


class _Package:
    def __init__(self, record: Record) -> None:
        self._record, self._folder = record, f"{os.getcwd()}/"
        self._files: dict[str, str] = {}
        self._running: dict[bytes, None] = {}
        self._has_begun = self._has_ended = self._has_failures = False
        for path in sorted(glob.glob("*_test.go")):
            with open(path, errors="replace") as file:
                for name in _DECLARATION.findall(file.read()):
                    self._files.setdefault(name, self._folder + path)
        record.write("enter", self._folder)

    def read(self, line: bytes) -> None:
        if (event := _EVENT.search(line)) and event[1] == b"RUN":
            self._running[event[2]] = None
            self._has_begun, self._has_ended = True, False
        elif result := _RESULT.search(line):
            self._running.pop(result[3], None)
            self._write(_OUTCOMES[result[2]], result[3])
        elif line.endswith((b"PASS\n", b"FAIL\n")):
            self._has_ended = True

    def finish(self, code: int, *, fails_fast: bool) -> None:
        if code:
            for name in self._running:  # They crashed, or ran out of time.
                self._write("failed", name)
            if not self._has_failures:
                self._record.write("errors", self._folder, "", "")
            if fails_fast or not self._has_ended:
                self._record.end(stopped=True)
        # A TestMain may skip all tests, for want of a database. That makes them missing at most.
        if code or self._has_ended or (not self._has_begun and "TestMain" in self._files):
            self._record.write("leave", self._folder)

    def _write(self, outcome: str, raw_name: bytes) -> None:
        name = raw_name.decode(errors="replace")
        if file := self._files.get(name.partition("/")[0]):  # Or a test has only printed it.
            self._record.write(outcome, file, name, file)
            self._has_failures |= outcome == "failed"


class _ShortOutput:
    """Holds back each test's log, and prints it under the test's result if that is a failure."""

    def __init__(self) -> None:
        self._logs: defaultdict[bytes, list[bytes]] = defaultdict(list)
        self._current = b""
        self._in_log = False

    def convert(self, line: bytes) -> bytes:
        if self._in_log and line.startswith(_LOG_CONTINUES) and not _RESULT.match(line):
            self._logs[self._current].append(line)
            return b""
        self._in_log = False
        if event := _EVENT.search(line):
            self._current = event[2]
            return line[: event.start()]
        if result := _RESULT.search(line):
            log, self._current = self._logs.pop(result[3], []), b""
            if result[2] != b"FAIL":
                return line[: result.start()]
            return line + b"".join(result[1] + each for each in log)
        if self._current and (logged := _LOG.search(line)):
            self._in_log = True
            self._logs[self._current].append(line[logged.start() :])
            return line[: logged.start()]
        return line
