"""A pytest plugin. With xdist it runs in the controller, which gets every worker's reports."""

from __future__ import annotations

import os
from typing import Any

from .record import Record

_RUNS_NO_TESTS = (
    *("version", "help", "markers", "cacheshow", "collectonly", "setuponly", "setupplan"),
    *("showfixtures", "show_fixtures_per_test"),
)
_INTERRUPTED, _INTERNAL_ERROR = 2, 3


def attach(config_module: Any) -> None:
    """`-p` and PYTEST_PLUGINS would be an error wherever the plugin can't be imported."""
    prepare = config_module._prepareconfig

    def prepare_with_plugin(args: Any = None, plugins: Any = None, *rest: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        if Record.current:
            return prepare(args, plugins, *rest, **named)
        record = Record.start("pytest")  # Before conftest.py is imported, which may exit.
        try:
            return prepare(args, [*(plugins or ()), _Plugin(record)], *rest, **named)
        except BaseException as error:
            if isinstance(error, config_module.ConftestImportFailure):
                file = str(error.path)
                record.write("errors", os.path.dirname(file) + "/", "conftest.py", file)
                record.end(stopped=True)
            record.release()
            raise

    config_module._prepareconfig = prepare_with_plugin


class _Plugin:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._root = ""
        self._outcomes: dict[tuple[str, object], str] = {}
        self._finished = 0
        self._stopped: bool | None = None
        self._interrupted = False

    def pytest_cmdline_main(self, config: Any) -> None:
        self._root = str(getattr(config, "rootpath", None) or config.rootdir)
        if any(getattr(config.option, name, None) for name in _RUNS_NO_TESTS):
            self._record.discard()

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._write("errors", report.nodeid)
        elif report.skipped:
            self._write("skipped", report.nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        key = report.nodeid, getattr(report, "node", None)
        is_subtest = hasattr(report, "context")
        if report.failed:
            self._outcomes[key] = "failed"
        elif report.outcome == "rerun":
            self._outcomes.pop(key, None)
        elif is_subtest:
            return
        elif report.skipped or hasattr(report, "wasxfail"):
            self._outcomes.setdefault(key, "skipped")
        elif report.when == "call":
            self._outcomes.setdefault(key, "passed")
        # The report of a crashed xdist worker belongs to no phase.
        if report.when not in ("setup", "call") and key in self._outcomes:
            self._write(self._outcomes.pop(key), report.nodeid)
            self._finished += 1

    def pytest_keyboard_interrupt(self) -> None:
        self._interrupted = True  # Also by pytest.exit(), which can choose the exit code.

    def pytest_sessionfinish(self, session: Any, exitstatus: int) -> None:
        if exitstatus != _INTERNAL_ERROR:
            left_out = self._finished < session.testscollected
            self._stopped = left_out or self._interrupted or exitstatus == _INTERRUPTED

    def pytest_unconfigure(self) -> None:
        # Only now, since other plugins write their JUnit XML as the session finishes.
        if self._stopped is not None:
            self._record.end(stopped=self._stopped)
        self._record.release()

    def _write(self, outcome: str, node_id: str) -> None:
        path, _, name = node_id.partition("::")
        file = os.path.normpath(os.path.join(self._root, path))
        is_folder = outcome == "errors" and os.path.isdir(file)
        self._record.write(outcome, file + "/" * is_folder, name, file)
