"""Which new files stay out of a snapshot."""

import os
import re
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ..layout import WORKSPACE, tool
from .context import git_dir

if TYPE_CHECKING:
    from .programs import Program

CHECK_SECONDS = 120
MAX_OUTER_RULES_BYTES = 1024 * 1024
# The rules from above the workspace, if that is part of a repository.
_OUTER_RULES = ".git/info/outer-ignore"

# Only names that nobody gives to work of their own: `build`, `dist` and `vendor` are not here.
_CACHE_NAMES = frozenset(
    b"""__pycache__ __pypackages__ .pytest_cache .mypy_cache .ruff_cache .hypothesis .tox .nox
    .eggs .venv .coverage .ipynb_checkpoints node_modules .npm .pnpm-store .next .nuxt .turbo
    .svelte-kit .parcel-cache .nyc_output .eslintcache .gradle .dart_tool .zig-cache .terraform
    .stack-work .phpunit.result.cache .DS_Store""".split()
)
_CACHE_ENDINGS = (b".pyc", b".pyo", b".egg-info", b".tsbuildinfo")
# A folder that holds one of these is a virtual environment or a cache, whatever it is called.
CACHE_MARKERS = (b"pyvenv.cfg", b"conda-meta", b"CACHEDIR.TAG")

# `git apply` refuses a whole patch for one name that some file system could take for `.git`.
_LIKE_DOT_GIT = re.compile(rb"(?i)(^|\\)(\.git|git~1)[. ]*($|[:\\])")


def is_cache(name: bytes) -> bool:
    return name in _CACHE_NAMES or name.endswith(_CACHE_ENDINGS)


def git_refuses(name: bytes, is_symlink: bool) -> bool:
    return bool(_LIKE_DOT_GIT.search(name)) or (is_symlink and name.lower() == b".gitmodules")


def keep_outer_rules() -> None:
    """Call it for the first snapshot only, so that nothing done to `.git` later has a say."""
    if os.path.isfile(path := f"{WORKSPACE}/{_OUTER_RULES}"):
        os.makedirs(f"{git_dir()}/info", exist_ok=True)
        with open(path, "rb") as rules, open(f"{git_dir()}/info/exclude", "wb") as kept:
            kept.write(rules.read(MAX_OUTER_RULES_BYTES))


def has_outer_rules() -> bool:
    return os.path.exists(f"{git_dir()}/info/exclude")


class GitIgnores:
    """Asks git about the workspace's .gitignore files. It starts at the first question."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._git: Program | None = None

    def names(self, path: bytes) -> bool:
        self._git = self._git or self._start()
        self._git.send(b"./%s\0" % path)  # with no ./, a leading colon would be pathspec magic
        _source, _line, pattern, echo = (self._git.read_field() for _ in range(4))
        if not echo:
            raise EOFError
        return bool(pattern) and not pattern.startswith(b"!")

    def _start(self) -> "Program":
        from subprocess import PIPE

        from .programs import running

        return self._stack.enter_context(
            running(
                [*tool("git"), "check-ignore", "--no-index", "--stdin", "-z", "-v", "-n"],
                WORKSPACE,
                CHECK_SECONDS,
                stdin=PIPE,
                variables={"GIT_DIR": git_dir(), "GIT_WORK_TREE": WORKSPACE},
                good_codes=(0, 1),
            )
        )
