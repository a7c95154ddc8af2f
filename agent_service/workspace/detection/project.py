"""A project as detection sees it: its files, the sandbox's programs, and the choice so far."""

import json
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agent_service.workspace.detection.toml import parse_toml
from agent_service.workspace.tree import Tree

T = TypeVar("T")

# Wrappers, since neither a virtual environment's python nor pnpm's scripts work through a link.
_PUT_ON_PATH = (
    'mkdir -p ~/.local/bin && for p in "$PWD"/{folder}/*; do [ -x "$p" ] || continue; '
    'w=~/.local/bin/${{p##*/}}; rm -f "$w"; '
    """printf '#!/bin/sh\\nexec "%s" "$@"\\n' "$p" >"$w"; chmod +x "$w"; done"""
)


@dataclass
class SetupChoice:
    installers: list[str] = field(default_factory=list)
    """Commands that install package managers. They need no lock file to be up to date."""
    steps: list[str] = field(default_factory=list)
    toolchains: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)
    """The files whose content it depends on."""
    broken: list[str] = field(default_factory=list)
    """Manifests that can't be parsed."""
    notes: list[str] = field(default_factory=list)
    locks: dict[str, str] = field(default_factory=dict)
    """By manifest: the lock file that the setup follows, or nothing if it has none."""
    is_patched: bool = False
    """Whether it is for a patch, and differs from the choice for the untouched files."""

    @property
    def commands(self) -> list[str]:
        return [*self.installers, *self.steps]


@dataclass(frozen=True)
class Demands:
    """What the untouched files are excused from, since mending it may be the goal."""

    builds: bool = False
    current_locks: Container[str] = ()


class Project:
    def __init__(
        self, tree: Tree, programs: Mapping[str, str], may_add_toolchains: bool, demands: Demands
    ) -> None:
        self.tree = tree
        self.programs = programs
        """What the image has, with the version where it is known."""
        self.may_add_toolchains = may_add_toolchains
        self.demands = demands
        self.choice = SetupChoice()

    def first(self, *paths: str) -> str:
        """The first of these files that exists."""
        return next(filter(self.tree.has, paths), "")

    def text(self, path: str) -> str:
        return self.tree.text(self.tree.resolve(path)).replace("\r\n", "\n")

    def find(self, path: str, pattern: str) -> str:
        """What the pattern's group first matches in the file."""
        found = re.search(pattern, self.text(path), re.MULTILINE | re.ASCII)
        return found[1] if found else ""

    def pinned(self, *tools: str) -> str:
        """The version in asdf's and mise's `.tool-versions`."""
        return self.find(".tool-versions", rf"^(?:{'|'.join(tools)})[ \t]+(\S+)")

    def toml(self, path: str) -> dict[str, Any]:
        return self._parsed(path, parse_toml)

    def json(self, path: str) -> dict[str, Any]:
        return self._parsed(path, json.loads)

    def _parsed(self, path: str, parse: Callable[[str], object]) -> dict[str, Any]:
        try:
            parsed = parse(self.text(path)) if self.tree.has(path) else {}
        except (ValueError, RecursionError):
            parsed = None
        if isinstance(parsed, dict):
            return parsed
        if path not in self.choice.broken:
            self.choice.broken.append(path)
        return {}

    def provide(self, program: str, *toolchains: str, suits: bool = True) -> bool:
        """Whether the sandbox will have the program. `suits` is about the image's own version."""
        has_it = program in self.programs
        if self.may_add_toolchains:
            self.choice.toolchains += [] if has_it and suits else toolchains
            return True
        if not has_it:
            self.choice.notes.append(f"The image has no {program}, so that part is left out.")
        return has_it

    def lock(self, manifest: str, *names: str) -> str:
        """The manifest's lock file: the first of these that exists."""
        self.choice.locks[manifest] = self.first(*names)
        return self.choice.locks[manifest]

    def must_be_current(self, lock: str) -> bool:
        return lock in self.demands.current_locks

    def run(self, *commands: str) -> None:
        self.choice.steps += commands

    def put_on_path(self, folder: str) -> None:
        self.run(_PUT_ON_PATH.format(folder=folder))


def lookup(table: object, keys: str, kind: type[T]) -> T:
    """The value at these dotted keys, or an empty one if it is missing or of another kind."""
    for key in keys.split("."):
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, kind) else kind()
