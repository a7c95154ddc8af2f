"""The simple commands of a call, in each form in which a rule should see them."""

import re
from itertools import dropwhile

from agent_service.shell_syntax import written_commands

Words = tuple[str, ...]

_PREFIX = re.compile(r"\w+=.*|-.*|[\d.]+[smh]?|sudo|env|exec|command|nohup|nice|time|timeout|xargs")
_GIT_OPTIONS_WITH_VALUES = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")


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
