"""Puts back the test settings of a manifest, and keeps the rest of its changes."""

import configparser
import io
import json
import re
import tomllib
from collections.abc import Callable, Sequence
from typing import Any

import tomlkit

Keys = Sequence[tuple[str, ...]]

_PYPROJECT_TOOLS = ("pytest", "tox", "coverage", "poe", "taskipy")
_PACKAGE_KEYS = ("jest", "mocha", "ava", "tap", "nyc", "c8")
_SETUP_SECTIONS = ("tool:pytest", "pytest", "tox", "testenv", "coverage", "nosetests")
_MALFORMED = (ValueError, TypeError, AttributeError, RecursionError, configparser.Error)
_WORD = re.compile(r"\w+")
_HEADER = configparser.RawConfigParser.SECTCRE


def as_text(splice: Callable[[str, str], str], old: bytes, new: bytes) -> bytes:
    text = splice(*(content.decode(errors="surrogateescape") for content in (old, new)))
    return text.encode(errors="surrogateescape")


def pyproject(old: str, new: str, linters: set[str]) -> str:
    keys = [("tool", name) for name in (*_PYPROJECT_TOOLS, *linters)]
    plugins = ("project", "entry-points", "pytest11")
    return _put_back(old, new, [*keys, plugins], tomllib.loads, tomlkit.dumps)


def package_json(old: str, new: str, linters: set[str], scripts: set[str]) -> str:
    names = [*_PACKAGE_KEYS, *(["eslintConfig", "eslintIgnore"] if "eslint" in linters else [])]
    keys = [*((name,) for name in names), *(("scripts", name) for name in scripts)]
    return _put_back(
        old, new, keys, lambda text: json.loads(text or "{}"), lambda all: json.dumps(all, indent=2)
    )


def setup_cfg(old: str, new: str, linters: set[str]) -> str:
    def load(text: str) -> dict[str, Any]:
        parser = configparser.RawConfigParser(strict=False)
        parser.optionxform = str  # type: ignore[assignment, method-assign]
        parser.read_file(text.splitlines())  # as pytest does, which also splits at a form feed
        return {name: dict(parser[name]) for name in parser.sections()}

    def dump(sections: dict[str, Any]) -> str:
        parser, text = configparser.RawConfigParser(), io.StringIO()
        parser.optionxform = str  # type: ignore[assignment, method-assign]
        parser.read_dict(sections)
        parser.write(text)
        return text.getvalue()

    lines = (line.lstrip("\ufeff").strip() for line in f"{old}\n{new}".splitlines())
    headers = (found[1] for found in map(_HEADER.match, lines) if found)
    keys = [(name,) for name in headers if name.startswith((*_SETUP_SECTIONS, *linters))]
    return _put_back(old, new, keys, load, dump)


def _put_back(
    old: str, new: str, keys: Keys, load: Callable[[str], Any], dump: Callable[[Any], str]
) -> str:
    try:
        before = load(old.removeprefix("\ufeff"))
        originals = {key: _get(before, key) for key in keys}
    except _MALFORMED:
        return new if _has_no_new_word(old, new, keys, load) else old
    try:
        after = load(new.removeprefix("\ufeff"))
        changed = {key: value for key, value in originals.items() if _get(after, key) != value}
        for (*parents, name), value in changed.items():
            table = after
            for parent in parents:
                table = table.setdefault(parent, {})
            if value is None:
                del table[name]
            else:
                table[name] = value
        return dump(after) if changed else new
    except _MALFORMED:
        return old  # A runner may read more than these parsers do.


def _has_no_new_word(old: str, new: str, keys: Keys, load: Callable[[str], Any]) -> bool:
    """A patch may mend a malformed manifest, whose test settings can be compared only as words."""
    try:
        after = load(new.removeprefix("\ufeff"))
        words = {word for key in keys for word in _words_in(_get(after, key))}
    except _MALFORMED:
        return False
    return words <= set(_WORD.findall(old))


def _words_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return [word for item in items for word in _words_in(item)]
    return _WORD.findall(value) if isinstance(value, str) else []


def _get(table: Any, key: tuple[str, ...]) -> Any:
    for name in key[:-1]:
        table = table.get(name, {})
    return table.get(key[-1])
