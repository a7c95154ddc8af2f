"""Finds what a setup may depend on, or may have left, that access times and checkpoints miss."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

MAX_SCRIPT_BYTES = 1024 * 1024
MAX_LOOKED_AT = 2000

_STATUS_IN_SHELL = re.compile(
    r"""
      (?<![\w.-]) (?: (?:stat|du|rsync)\s | ls\ +-\w*[lSt] | wc\ +(?:-\w*c|--bytes) | cp\ +-\w*u )
    | \s -(?: [no]t | size | newer\w* | [acm](?:time|min) | printf ) \s
    """,
    re.VERBOSE,
)
_STATUS_IN_CODE = re.compile(
    r"""
      \b (?: (?:get|file)(?:mtime|size) | st_(?:mtime|size)\w* | File\.size | ModTime ) \b
    | \b (?: l?stat(?:Sync)? | os\.(?:Stat|Lstat) | fs::metadata ) \(
    | \.mtime(?:Ms)?\b
    """,
    re.VERBOSE,
)
_SHELL_ENDINGS = (".sh", ".bash", "package.json")
_CODE_ENDINGS = (".py", ".js", ".cjs", ".mjs", ".ts", ".rb", ".php", ".pl", ".go", "build.rs")
_MAKEFILE = re.compile(r"(?i)(?:^|/)(?:(?:gnu)?makefile(?:\.\w+)?|rakefile)$|\.(?:mk|ninja)$")
_LISTS_ANY_FILE = re.compile(r"\$[({]shell +(?:find|ls|git ls-files)\b|(?:/|wildcard )\*(?![.*/])")


def looked_at(commands: list[str], reads: list[str]) -> list[str] | None:
    """The files whose size or time it may have gone by, as make does. None if that may be any."""
    makefiles = "\n".join(_text(path) for path in reads if _MAKEFILE.search(path))
    named = {os.path.normpath(word) for word in re.findall(r"[\w./-]+", "\n".join(commands))}
    shell = [*commands, makefiles, *(_text(path) for path in reads if _is_script(path, named))]
    code = [*shell, *(_text(path) for path in reads if path.endswith(_CODE_ENDINGS))]
    if any(map(_STATUS_IN_SHELL.search, shell)) or any(map(_STATUS_IN_CODE.search, code)):
        return None
    if not makefiles:
        return []
    if _LISTS_ANY_FILE.search(makefiles):
        return None
    # By the stem, since an implicit rule makes parser.c from a parser.y that nothing names.
    stems = set(re.findall(r"[\w-]+", makefiles))
    endings = tuple(re.findall(r"[%*][\w-]*(\.\w+)", makefiles))
    found = [
        os.fsencode(path).decode(errors="replace")
        for path in _files()
        if path.endswith(endings) or _stem(path) in stems
    ]
    return found if len(found) <= MAX_LOOKED_AT else None


def has_shared_memory() -> bool:
    """/dev/shm is memory, so no checkpoint has its files."""
    return os.path.isdir("/dev/shm") and bool(os.listdir("/dev/shm"))


def _files() -> Iterator[str]:
    for folder, folders, names in os.walk("."):
        folders[:] = set(folders) - {".git", "node_modules", ".venv"}
        yield from (os.path.join(folder, name)[2:] for name in names)


def _stem(path: str) -> str:
    word = re.search(r"[\w-]+", os.path.basename(path))
    return word[0] if word else ""


def _is_script(path: str, named: set[str]) -> bool:
    """One with no ending needs no `#!` if a command gives it to a shell."""
    is_given = path in named and not os.path.splitext(path)[1]
    return is_given or path.endswith(_SHELL_ENDINGS) or _text(path, 2) == "#!"


def _text(path: str, most_bytes: int = MAX_SCRIPT_BYTES) -> str:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(most_bytes).decode(errors="replace")
    return ""
