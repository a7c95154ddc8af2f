"""What a name says about a file, an npm script or a make target."""

import re
from collections.abc import Iterable

from agent_service.path_patterns import PathPatterns

_CODE = "rb js jsx mjs cjs ts tsx mts cts coffee py lua cr ex exs sh php dart".split()
_TESTS = PathPatterns(
    [
        *"""
        test/ tests/ __tests__/ __mocks__/ __snapshots__/ __fixtures__/ testdata/ e2e/ test_*.*
        *_test.* *_tests.* *_unittest.* test.py tests.py tests.rs *Test.java *Tests.java *IT.java
        *Test.kt *Tests.cs *Test.php *Tests.swift *Spec.scala *.bats *.snap
        """.split(),
        # API descriptions are called spec too, so these count only for code.
        *(
            pattern.format(ending)
            for pattern in ("**/spec/**/*.{}", "*.spec.{}", "*.test.{}", "*_spec.{}")
            for ending in _CODE
        ),
        *(f"test.{ending}" for ending in ("js", "mjs", "cjs", "ts")),
        "**/spec/fixtures/",
        # The setup reads these, and a new test may need a new package.
        "!*requirements*.txt",
        "!*requirements*.in",
    ]
)
# The modules at the top would be imported in place of the runner.
_RUNNER_FILES = PathPatterns(
    """
    conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini noxfile.py .coveragerc
    sitecustomize.py usercustomize.py /pytest.py /pytest/ /_pytest/ /unittest.py /unittest/
    /*.dist-info/entry_points.txt jest.config.* jest.setup.* setupTests.* vitest.config.*
    vitest.setup.* vitest.workspace.* .mocharc* karma.conf.* playwright.config.* ava.config.*
    .nycrc* .c8rc* .npmrc .rspec phpunit.xml* **/.cargo/config* **/.config/nextest.toml
    """.split()
)
# A linter's settings judge only if a check runs it.
_LINTER_FILES = {
    "ruff": PathPatterns(["ruff.toml", ".ruff.toml"]),
    "mypy": PathPatterns(["mypy.ini", ".mypy.ini"]),
    "flake8": PathPatterns([".flake8"]),
    "pylint": PathPatterns(["pylintrc", ".pylintrc"]),
    "pyright": PathPatterns(["pyrightconfig.json"]),
    "eslint": PathPatterns(["eslint.config.*", ".eslintrc*", ".eslintignore"]),
    "clippy": PathPatterns(["clippy.toml", ".clippy.toml"]),
    "golangci-lint": PathPatterns([".golangci.*"]),
}
LINTERS = frozenset(_LINTER_FILES)
_BUILD_FILES = PathPatterns(
    "CMakeLists.txt *.cmake meson.build Cargo.toml Makefile.am BUILD BUILD.bazel *.cabal "
    "GNUmakefile [Mm]akefile *.mk *.csproj".split()
)

_TEST_WORDS = {"check", "checks", "test", "tests", "runtests", "unittest", "verify", "ci", "lint"}
_EXPECTATION_WORDS = {"expected", "golden"}
_BUILD_WORDS = {
    *"all build prebuild postbuild bundle compile install deps setup prepare generate gen".split(),
    *"codegen clean dist start run serve migrate".split(),
}


def is_test_file(path: str) -> bool:
    return _TESTS.match(path)


def configures_checks(path: str, linters: Iterable[str]) -> bool:
    return _RUNNER_FILES.match(path) or any(_LINTER_FILES[name].match(path) for name in linters)


def is_build_file(path: str) -> bool:
    return _BUILD_FILES.match(path)


def has_test_word(name: str) -> bool:
    """True of `run-tests.sh` and `test:unit`, and not of `checkout.sh` or `release:latest`."""
    return not _TEST_WORDS.isdisjoint(_words(name))


def has_expectation_word(name: str) -> bool:
    return not _EXPECTATION_WORDS.isdisjoint(_words(name))


def has_build_word(name: str) -> bool:
    return not has_test_word(name) and not _BUILD_WORDS.isdisjoint(_words(name))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
