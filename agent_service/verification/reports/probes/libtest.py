"""Reads what Rust's test programs print. Their JSON and JUnit formats need a nightly compiler."""

import re
from collections.abc import Iterator

_COLOUR = re.compile(rb"\x1b(\[[\d;]*m|\(B)|\x0f")
_START = re.compile(r"running (\d+) tests?$")
_END = re.compile(r"test result: \w+\. (\d+) passed; (\d+) failed; (\d+) ignored; (\d+) measured")
_NAME = r"test (\S+|.+? \(line \d+\))(?: - (?:should panic|compile(?: fail)?))? +\.\.\. "
# Under --nocapture, what tests print can stand before a name, and between it and its result.
_TEST = re.compile(_NAME + "(ok|FAILED|ignored)?")
_OUTCOMES = {"ok": "passed", "FAILED": "failed", "ignored": "skipped"}
_DOTS_IN_A_ROW = 87


def plain(line: bytes) -> str:
    return _COLOUR.sub(b"", line).decode(errors="replace").rstrip("\n")


class BinaryRun:
    def __init__(self, count: int) -> None:
        self.count = count
        self.results: dict[str, str] = {}
        self.has_ended = False
        self.heading = ""
        """The last heading of its summary."""

    def outcomes(self, *, has_failed: bool) -> Iterator[tuple[str, str]]:
        """The summary lists every failure. With no summary, a test with no result was cut off."""
        default = "passed" if self.has_ended else "failed" if has_failed else "skipped"
        return ((name, outcome or default) for name, outcome in self.results.items())


class Libtest:
    def __init__(self) -> None:
        self.runs: list[BinaryRun] = []
        self._open: list[BinaryRun] = []

    def read(self, line: str) -> None:
        if start := _START.match(line):
            self.runs.append(BinaryRun(int(start[1])))
            self._open.append(self.runs[-1])
        elif not self._open:
            return
        elif end := _END.match(line):
            self._close(sum(map(int, end.groups())))
        else:
            self._read_in(self._open[-1], line)

    def _read_in(self, run: BinaryRun, line: str) -> None:
        if line in ("failures:", "successes:"):
            run.heading = line
        elif not run.heading:
            for name, result in _TEST.findall(line):
                run.results[name] = _OUTCOMES.get(result, "")
        elif run.heading == "failures:" and line.startswith("    ") and line[4:] in run.results:
            run.results[line[4:]] = "failed"

    def _close(self, count: int) -> None:
        """A run that began within this one was started by one of its tests."""
        run = next((each for each in reversed(self._open) if each.count == count), self._open[-1])
        run.has_ended = True
        position = self._open.index(run)
        for inner in self._open[position + 1 :]:  # It never ended, so it took this one's lines.
            run.results = inner.results | run.results
        del self._open[position:], self.runs[self.runs.index(run) + 1 :]


class ShortOutput:
    """Turns the line of each test into what --quiet prints."""

    def __init__(self) -> None:
        self._total = self._done = self._column = 0

    def convert(self, line: bytes) -> bytes:
        if start := _START.match(plain(line)):
            self._total, self._done, self._column = int(start[1]), 0, 0
        if not (test := _TEST.match(plain(line))) or not test[2]:
            return line
        if test[2] == "FAILED":
            row = self._end_row() if self._column else ""
            self._done += 1
            return f"{row}{test[1]} --- FAILED\n".encode()
        self._done += 1
        self._column += 1
        row = self._end_row() if self._column == _DOTS_IN_A_ROW else ""
        return f"{'.' if test[2] == 'ok' else 'i'}{row}".encode()

    def _end_row(self) -> str:
        self._column = 0
        return f" {self._done}/{self._total}\n"
