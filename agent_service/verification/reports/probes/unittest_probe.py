"""Records what unittest's text runner tells its result. Django's runner is built on it too."""

from __future__ import annotations

import os
import sys

from .record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_OUTCOMES = {
    "addSuccess": "passed",
    "addFailure": "failed",
    "addError": "failed",
    "addUnexpectedSuccess": "failed",
    "addSkip": "skipped",
    "addExpectedFailure": "skipped",
}
# Before Python 3.9, a script's __file__ is relative to this.
_START = os.readlink("/proc/self/cwd")


class _Run:
    current: _Run | None = None

    def __init__(self) -> None:
        self.record = Record.start("unittest")
        self.result: Any = None
        self.has_runner = False
        self.planned: list[tuple[str, tuple[str, str]]] = []
        self._outcomes: dict[int, str] = {}
        _Run.current = self

    def note(self, test: Any, outcome: str) -> None:
        if type(test).__name__ == "_ErrorHolder":
            if outcome == "failed":
                self._note_fixture_error(test.description)
            return
        key = id(test.test_case if type(test).__name__ == "_SubTest" else test)
        if self._outcomes.get(key) != "failed":
            self._outcomes[key] = outcome

    def finish(self, test: Any) -> None:
        outcome = self._outcomes.pop(id(test), "skipped")
        if type(test).__module__ != "unittest.loader":
            file, name = _identify(test)
            self.record.write(outcome, file, name, file)
        elif outcome == "failed":  # It stands for a module that could not be imported.
            file = _find_module(test._testMethodName)
            is_package = file.endswith("/__init__.py")
            suite = os.path.dirname(file) + "/" if is_package else file
            self.record.write("errors", suite, "" if file else test._testMethodName, file)

    def _note_fixture_error(self, description: str) -> None:
        """The description is like `setUpClass (module.Class)`. As in pytest, its tests fail."""
        fixture, _, owner = description.rstrip(")").partition(" (")
        owned = [test for name, test in self.planned if name.startswith(owner + ".")]
        if fixture.startswith("setUp") and owned:
            for file, name in owned:
                self.record.write("failed", file, name, file)
            self.planned = [each for each in self.planned if not each[0].startswith(owner + ".")]
        else:
            file = owned[0][0] if owned else ""
            self.record.write("errors", file, description, file)

    def close(self) -> None:
        _Run.current = None
        self.record.release()


def attach(unittest: Any) -> None:
    _wrap(unittest.TestProgram, "__init__", _around_program)
    _wrap(unittest.TextTestRunner, "run", _around_runner)
    for method in (*_OUTCOMES, "startTestRun", "addSubTest", "stopTest"):
        _listen(unittest.TestResult, method)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    import functools  # unittest has imported it already

    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        try:
            return around(original, *arguments, **options)
        except BaseException as error:
            _hide_own_frames(error)
            raise

    setattr(owner, name, wrapper)


def _hide_own_frames(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    error.__traceback__ = frames


def _around_program(start: Callable[..., None], program: Any, *rest: Any, **options: Any) -> None:
    """Starts the record before the tests are imported, since one of them may exit."""
    if Record.current or {"-h", "--help"} & set(sys.argv):
        return start(program, *rest, **options)
    run = _Run()
    try:
        return start(program, *rest, **options)
    except Exception:
        if not run.has_runner:
            run.record.write("errors", "", "", "")
            run.record.end(stopped=True)
        raise
    finally:
        if run.result is None and hasattr(program, "result"):  # Another runner ran them.
            run.record.discard()
        run.close()


def _around_runner(start: Callable[..., Any], runner: Any, test: Any, *rest: Any, **kw: Any) -> Any:
    run = _Run.current
    if run.has_runner if run else Record.current:
        return start(runner, test, *rest, **kw)
    run = run or _Run()
    run.has_runner = True
    run.planned = [(case.id(), _identify(case)) for case in _cases(test)]
    try:
        result = start(runner, test, *rest, **kw)
        if run.result is None:  # Its result is no TestResult.
            run.record.discard()
        run.record.end(stopped=bool(getattr(result, "shouldStop", False)))
        return result
    finally:
        run.close()


def _listen(result_class: Any, method: str) -> None:
    def around(call: Callable[..., Any], result: Any, *arguments: Any, **options: Any) -> Any:
        run = _Run.current
        if run and run.has_runner and run.result is None and method == "startTestRun":
            run.result = result
        elif run and result is run.result and arguments:
            if method == "stopTest":
                run.finish(arguments[0])
            elif method != "addSubTest":
                run.note(arguments[0], _OUTCOMES[method])
            elif arguments[-1] is not None:
                run.note(arguments[0], "failed")
        return call(result, *arguments, **options)

    _wrap(result_class, method, around)


def _cases(test: Any) -> Iterator[Any]:
    unittest = sys.modules["unittest"]
    if isinstance(test, unittest.TestCase):
        yield test
    elif isinstance(test, unittest.TestSuite):
        for member in getattr(test, "_tests", ()):  # Iterating could use up a lazy suite.
            yield from _cases(member)


def _identify(test: Any) -> tuple[str, str]:
    """Its file, and its name there."""
    module, name = type(test).__module__, str(test.id())
    if module == "doctest":
        file = test._dt_test.filename
    elif module.startswith("unittest."):
        file = ""
    else:
        file = getattr(sys.modules.get(module), "__file__", "")
        name = name[len(module) + 1 :] if name.startswith(module + ".") else name
    return os.path.normpath(os.path.join(_START, file)) if file else "", name


def _find_module(name: str) -> str:
    stem = name.replace(".", "/")
    paths = (
        os.path.normpath(os.path.join(_START, folder, stem + ending))
        for folder in sys.path
        for ending in (".py", "/__init__.py")
    )
    return next(filter(os.path.isfile, paths), "")
