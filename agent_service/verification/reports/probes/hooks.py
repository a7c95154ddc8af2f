"""Waits in a project's Python for a runner to be imported, and then attaches its probe."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would slow every start of Python.
if TYPE_CHECKING:
    from typing import Any

_PROBES = {
    "_pytest.config": "pytest_probe",
    "unittest": "unittest_probe",
    "tox": "tox_probe",
    "nox": "tox_probe",
}


class _Finder:
    """Finds nothing itself: it lets the other finders answer, and adds a step to their loader."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _PROBES or self._is_asking:
            return None
        self._is_asking = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._is_asking = False
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) != name:  # Only a loader of this one module is changed.
            return spec

        def exec_module(module: Any) -> None:
            del loader.exec_module
            loader.exec_module(module)
            probe = __import__(f"{__package__}.{_PROBES[name]}", fromlist=["attach"])
            try:  # noqa: SIM105
                probe.attach(module)
            except AttributeError:  # It is a module of the project's, with the runner's name.
                pass

        loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())
