"""What the permission rules know of commands: how one may be spelt, and whether it only reads."""

import getopt
import re
from itertools import dropwhile

from agent_service.shell_syntax import written_commands

Words = tuple[str, ...]

_PREFIX = re.compile(r"\w+=.*|-.*|[\d.]+[smh]?|sudo|env|exec|command|nohup|nice|time|timeout|xargs")
_GIT_OPTIONS_WITH_VALUES = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
# Only options that are known to be harmless, and none that follows symlinks. The sandbox also has
# the kernel refuse these commands any write.
_OPTIONS = {
    "ls": ("1AaCcdFfghiklmnopRrSstUuXx", ["all", "almost-all", "recursive", "human-readable"]),
    "cat": ("AbEensTtv", ["number"]),
    "grep": (
        "abcEFGHhIiLlnoPqrsvwxzZA:B:C:e:m:",
        ["include=", "exclude=", "exclude-dir=", "recursive", "line-number", "ignore-case"],
    ),
}
_FIND_WORDS = frozenset(
    """
    ( ) ! -a -and -o -or -not -print -print0 -ls -prune -quit -empty -depth -xdev -executable
    -readable -true -false
    """.split()
)
_FIND_TESTS = frozenset(
    """
    -name -iname -path -ipath -wholename -regex -iregex -regextype -lname -type -size -perm
    -maxdepth -mindepth -mtime -mmin -links -printf
    """.split()
)


def commands_of_script(script: object) -> list[Words]:
    return _with_bare_forms(written_commands(script)) if isinstance(script, str) else []


def commands_of_argv(argv: object) -> list[Words]:
    return _with_bare_forms([list(map(str, argv))]) if isinstance(argv, list) else []


def _with_bare_forms(commands: list[list[str]]) -> list[Words]:
    """Without `sudo`, `FOO=1` and the like, a command is judged a second time."""
    bare = (dropwhile(_PREFIX.fullmatch, words) for words in commands)
    return list(dict.fromkeys(filter(None, map(tuple, [*commands, *bare]))))


def spellings(command: Words) -> list[str]:
    """As written, without the program's folder, and without git's options before its command."""
    program, rest = command[0].rpartition("/")[2], command[1:]
    options = 0
    while program == "git" and options < len(rest) and rest[options].startswith("-"):
        options += 2 if rest[options] in _GIT_OPTIONS_WITH_VALUES else 1
    return [" ".join(words) for words in (command, (program, *rest), (program, *rest[options:]))]


def paths_read_by(argv: list[str]) -> list[str]:
    """Raises ValueError for a command that may do more than read."""
    program, *arguments = argv
    if program == "find":
        return _paths_of_find(arguments)
    if program not in _OPTIONS:
        raise ValueError("`execute` runs only ls, cat, grep and find")
    try:
        options, operands = getopt.gnu_getopt(arguments, *_OPTIONS[program])
    except getopt.GetoptError as error:
        raise ValueError(f"{program}'s option `{error.opt}` is not allowed") from None
    first_is_pattern = program == "grep" and "-e" not in dict(options)
    return operands[1:] if first_is_pattern else operands


def _paths_of_find(arguments: list[str]) -> list[str]:
    paths: list[str] = []
    words = iter(arguments)
    for word in words:
        if word in _FIND_TESTS:
            next(words, None)
        elif word.startswith("-") and word not in _FIND_WORDS:
            raise ValueError(f"find's `{word}` is not allowed")
        elif word not in _FIND_WORDS:
            paths.append(word)
    return paths


def objection_to(arguments: dict[str, object]) -> str:
    argv = arguments.get("argv")
    if not (isinstance(argv, list) and argv and all(isinstance(word, str) for word in argv)):
        return "argv must be a list of strings"
    try:
        paths_read_by(argv)
    except ValueError as error:
        return str(error)
    return ""
