"""tox and nox give their commands a new environment. This puts the probes back into it."""

from __future__ import annotations

import subprocess
from typing import Any

from .record import Record, with_probes


def attach(_: object) -> None:
    start = subprocess.Popen.__init__

    def start_with_probes(self: Any, *arguments: Any, **options: Any) -> None:
        if not Record.current and "PATH" in (options.get("env") or ()):
            options["env"] = with_probes(dict(options["env"]))
        start(self, *arguments, **options)

    subprocess.Popen.__init__ = start_with_probes  # type: ignore[method-assign]
