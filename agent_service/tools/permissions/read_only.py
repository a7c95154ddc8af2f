"""The commands that an agent may run while it can only read.

Options are listed if they are known to be harmless, so that an unknown one is refused. None that
follows symlinks is listed. The sandbox also has the kernel refuse these commands any write.
"""

import getopt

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
