"""What the guest must still know after a pause, so that nothing takes effect twice.

It is a file of JSON lines, each a kind, a key and a value, in which the last line for a key counts.
Commands can write to it, and so spoil only their own sandbox's memory.
"""

from __future__ import annotations

import json
import os
import stat
from contextlib import suppress

from .frames import TYPE_CHECKING
from .layout import LEDGER

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

# The file is written afresh once it has grown by this much, and to twice its size.
_MIN_GROWTH_BYTES = 256 << 10
_MAX_READ_BYTES = 64 << 20


class Ledger:
    def __init__(self) -> None:
        self._sources: dict[str, Callable[[], Iterable[tuple[str, Any]]]] = {}
        self._loaded: dict[str, dict[str, Any]] = {}
        self._file: int | None = None
        self._size = self._rewrite_size = 0

    def load(self) -> None:
        with suppress(OSError), open(os.open(LEDGER, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            for line in file.read(_MAX_READ_BYTES * is_file).splitlines():
                with suppress(ValueError, TypeError, RecursionError):  # A crash cut it short.
                    kind, key, value = json.loads(line)
                    self._loaded.setdefault(kind, {})[key] = value

    def take(self, kind: str, source: Callable[[], Iterable[tuple[str, Any]]]) -> dict[str, Any]:
        """Gives what was loaded of this kind, for which `source` answers from now on."""
        self._sources[kind] = source
        return self._loaded.pop(kind, {})

    def note(self, kind: str, key: str, value: object) -> None:
        with suppress(OSError):  # A full disk must not keep `rm` from running.
            if self._file is None or self._size > self._rewrite_size:
                self._rewrite()
            assert self._file is not None
            self._size += os.write(self._file, _line(kind, key, value))

    def _rewrite(self) -> None:
        lines = [_line(kind, *item) for kind, old in self._loaded.items() for item in old.items()]
        lines += [_line(kind, *item) for kind, source in self._sources.items() for item in source()]
        draft = f"{LEDGER}.draft"
        with suppress(FileNotFoundError):
            os.unlink(draft)
        with open(draft, "xb") as file:
            self._size = file.write(b"".join(lines))
            file.flush()
            os.rename(draft, LEDGER)
            if self._file is not None:
                os.close(self._file)
            self._file = os.dup(file.fileno())
        self._rewrite_size = 2 * self._size + _MIN_GROWTH_BYTES


def _line(kind: str, key: str, value: object) -> bytes:
    return json.dumps([kind, key, value], separators=(",", ":")).encode() + b"\n"
