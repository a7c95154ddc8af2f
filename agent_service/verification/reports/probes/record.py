"""Writes the record of one invocation of a runner. node/record.cjs writes the same format.

A record is lines of fields, with tabs between them:

    start   RUNNER
    passed  SUITE  TEST  FILE       also failed, skipped and errors
    enter   PART                    a process that the runner started, which must `leave` again
    leave   PART
    end     complete                or stopped, if tests were left out; that holds once written

The file's name starts with the time at which the runner started.
"""

from __future__ import annotations

import os

# Bound now, since tests replace what is in `os` and `time` with fakes.
from posix import close, getpid, unlink, write
from posix import open as open_file
from time import time_ns

FOLDER = os.path.dirname(os.path.dirname(__file__))
RECORDS = f"{FOLDER}/records"
SWITCH = "WORKCELL_PROBES"
"""The probes act only where this variable names their folder."""
ADDED = {
    "PATH": (f"{FOLDER}/bin", ":"),
    "PYTHONPATH": (f"{FOLDER}/probes/python", ":"),
    "NODE_OPTIONS": (f"--require={FOLDER}/probes/node/preload.cjs", " "),
}
"""What goes in front of each variable, and its separator."""

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


def with_probes(environment: dict[str, str]) -> dict[str, str]:
    changed = without_probes(environment)
    for name, (entry, separator) in ADDED.items():
        changed[name] = separator.join(filter(None, [entry, changed.get(name)]))
    return {**changed, SWITCH: FOLDER}


def without_probes(environment: dict[str, str]) -> dict[str, str]:
    changed = {name: value for name, value in environment.items() if name != SWITCH}
    for name, (entry, separator) in ADDED.items():
        if changed.get(name) == entry:
            del changed[name]
        elif name in changed:
            changed[name] = separator.join(e for e in changed[name].split(separator) if e != entry)
    return changed


def _set_environment(wanted: dict[str, str]) -> None:
    for name in (SWITCH, *ADDED):
        if name in wanted:
            os.environ[name] = wanted[name]
        else:
            os.environ.pop(name, None)


class Record:
    """While one is open, the probes are off, so a runner that a test starts is not recorded."""

    current: Record | None = None

    def __init__(self, path: str) -> None:
        self.path = path
        self._pid = getpid()

    @staticmethod
    def start(runner: str) -> Record:
        record = Record.current = Record(f"{RECORDS}/{time_ns()}-{getpid()}")
        _set_environment(without_probes(dict(os.environ)))
        record.write("start", runner)
        return record

    def write(self, *fields: str) -> None:
        if getpid() != self._pid:  # A test has forked.
            return
        line = "\t".join(
            field.replace("\t", "\\t").replace("\n", "\\n").replace("\0", "\\x00")
            for field in fields
        )
        try:
            # Opened for each line, since tests close, count and run out of descriptors.
            descriptor = open_file(self.path, _APPEND, 0o666)
            try:
                write(descriptor, f"{line}\n".encode("utf-8", "backslashreplace"))
            finally:
                close(descriptor)
        except OSError:  # The report is then incomplete, and the tests go on.
            pass

    def has_results(self) -> bool:
        """Whether any process has added to the first line."""
        try:
            with open(self.path, "rb") as file:
                return bool(file.readline() and file.readline())
        except OSError:
            return False

    def end(self, *, stopped: bool) -> None:
        self.write("end", "stopped" if stopped else "complete")
        self.release()

    def discard(self) -> None:
        """For an invocation that is not meant to run tests, such as `pytest --version`."""
        try:  # noqa: SIM105 (contextlib would be one more import in the project's Python)
            unlink(self.path)
        except OSError:
            pass
        self._pid = 0
        self.release()

    def release(self) -> None:
        if Record.current is self:
            Record.current = None
            _set_environment(with_probes(dict(os.environ)))
