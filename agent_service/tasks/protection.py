"""Which files a patch may not change."""

import configparser
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from agent_service.path_patterns import PathPatterns
from agent_service.tasks.details import Files
from workcell.agent import v1 as pb

# The agent may add tests, but not change or delete the ones that judge it.
_EXISTING_TESTS = PathPatterns(
    """
    test/ tests/ __tests__/ __mocks__/ __snapshots__/ spec/ testdata/ e2e/ test_*.* *_test.*
    *_tests.* *.test.* *.spec.* *_spec.rb test.py tests.py test.js *Test.java *Tests.java *Test.kt
    *Tests.cs *Test.php test*.sh check*.sh run[-_]tests*
    """.split()
)
# Adding one of these changes how tests run, as much as editing one does. The modules at the top
# would be imported in place of the runner.
_RUNNER_FILES = PathPatterns(
    """
    conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini noxfile.py .coveragerc
    sitecustomize.py usercustomize.py /pytest.py /pytest/ /_pytest/ /unittest.py /unittest/
    /*.dist-info/entry_points.txt jest.config.* jest.setup.* vitest.config.* vitest.setup.*
    vitest.workspace.* .mocharc* karma.conf.* playwright.config.* ava.config.* .npmrc .rspec
    phpunit.xml* **/.cargo/config*
    """.split()
)
_MAKEFILES = PathPatterns(["GNUmakefile", "[Mm]akefile", "*.mk"])
_MANIFESTS = ("pyproject.toml", "setup.cfg", "package.json")
MAX_SCRIPT_DEPTH = 8


class Protection:
    def __init__(self, request: pb.RunTaskRequest) -> None:
        self._named = request.protected_paths
        self._patterns = PathPatterns(self._named)
        self._default = bool(request.checks) and not (
            request.protected_paths or request.no_default_protected_paths
        )
        self._runs_make = any(re.search(r"\bmake\b", check) for check in request.checks)

    def covers(self, path: str, *, added: bool) -> bool:
        if not self._default:
            return self._patterns.match(path)
        return (
            _RUNNER_FILES.match(path)
            or (self._runs_make and _MAKEFILES.match(path))
            or (not added and _EXISTING_TESTS.match(path))
        )

    def among(self, files: Files) -> set[str]:
        return {path for path in files if self.covers(unquote(path), added=files[path].added)}

    def covers_part_of(self, path: str) -> bool:
        """A manifest is free to change, but for its `runner_settings`."""
        return self._default and PurePosixPath(path).name in _MANIFESTS

    def describe(self) -> str:
        if not self._default:
            return ", ".join(self._named)
        return (
            "the existing test files, and the test runners' configuration (a new conftest.py, and "
            f"the test settings in {', '.join(_MANIFESTS)} included)"
            + (", and the makefiles" if self._runs_make else "")
            + ". You may add new test files"
        )


def runner_settings(path: str, content: bytes, checks: Iterable[str]) -> list[Any]:
    """The parts of a manifest that say how tests run. A missing file has no content."""
    try:
        text = content.decode("utf-8-sig")
        match PurePosixPath(path).name:
            case "pyproject.toml":
                tools = tomllib.loads(text).get("tool", {})
                return [tools.get(name) for name in ("pytest", "tox", "coverage")]
            case "setup.cfg":
                parser = configparser.RawConfigParser()
                parser.read_string(text)
                return [dict(parser[name]) for name in parser if "test" in name]
            case _:
                package = json.loads(text or "{}")
                return [
                    _scripts_that_judge(package.get("scripts", {}), " ".join(checks)),
                    *(package.get(name) for name in ("jest", "mocha", "ava")),
                ]
    except (ValueError, AttributeError, RecursionError, configparser.Error):
        return [content]


def _scripts_that_judge(scripts: dict[str, Any], checks: str) -> dict[str, Any]:
    """Those for tests, those that a check names, those that these name, and their hooks."""
    found: dict[str, Any] = {}
    for _ in range(MAX_SCRIPT_DEPTH):
        named = set(re.findall(r"[\w:.-]+", f"{checks} {' '.join(map(str, found.values()))}"))
        found = {
            name: script
            for name, script in scripts.items()
            if "test" in name or {name, re.sub("^(pre|post)", "", name)} & named
        }
    return found
