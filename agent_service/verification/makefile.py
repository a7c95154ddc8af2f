"""Reads a makefile's rules and variables, far enough to follow a check through it."""

import re
from dataclasses import dataclass, field

from agent_service.shell_syntax import UNKNOWN

NAMES = ("GNUmakefile", "makefile", "Makefile")  # in the order that make tries them
MAX_EXPANSIONS = 8
MAX_EXPANDED_CHARS = 100_000

_LINE = re.compile(r"(?:\\\r?\n|[^\n])*\n?")
_VARIABLE = re.compile(r" *(?:(?:export|override) +)*([\w.-]+) *(\+|\?|:{1,3}|!)?=(.*)", re.S)
_DEFINE = re.compile(r" *(?:(?:export|override) +)*define +([\w.-]+)")
_RULE = re.compile(r"([^:#=\t][^:#=]*)::?([^;#]*)(?:;(.*)|#.*)?", re.S)
_INCLUDE = re.compile(r" *[-s]?include +([^#]*)")
_CONDITIONAL = re.compile(r" *(ifn?eq|ifn?def|else|endif)\b")
_REFERENCE = re.compile(r"\$\$|\$[({]([\w.-]+)[)}]|\$\([^()]*\)")


@dataclass
class Statement:
    start: int
    end: int
    variable: str = ""
    value: str = ""
    targets: str = ""
    prerequisites: str = ""
    recipe: list[str] = field(default_factory=list)


@dataclass
class Makefile:
    statements: list[Statement] = field(default_factory=list)
    includes: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


def parse(text: str) -> Makefile:
    makefile, rule, definition = Makefile(), None, None
    for found in _LINE.finditer(text):
        line = re.sub(r"\\\r?\n\s*", " ", found[0]).rstrip()
        statement = Statement(*found.span())
        if definition:
            definition.end = found.end()
            if line.strip() == "endef":
                makefile.variables[definition.variable], definition = definition.value, None
            else:
                definition.value += f"{line}\n"
        elif rule and line.startswith("\t"):
            rule.recipe.append(line)
            rule.end = found.end()
        elif not line.strip() or line.lstrip().startswith("#"):
            continue
        elif _CONDITIONAL.match(line):
            # One that is within a recipe belongs to its rule, so that it stays balanced.
            if rule and text.count("\n\t", rule.start, rule.end) and _closes(line, rule, text):
                rule.end = found.end()
        elif named := _DEFINE.match(line):
            statement.variable, definition, rule = named[1], statement, None
            makefile.statements.append(statement)
        elif assigned := _VARIABLE.fullmatch(line):
            name, operator, value = assigned.groups()
            statement.variable, statement.value, rule = name, value.partition("#")[0].strip(), None
            earlier = makefile.variables.get(name, "") if operator == "+" else ""
            makefile.variables[name] = f"{earlier} {statement.value}".strip()
            makefile.statements.append(statement)
        elif included := _INCLUDE.match(line):
            makefile.includes.append(included[1])
            rule = None
        elif head := _RULE.fullmatch(line):
            statement.targets, statement.prerequisites, rule = head[1], head[2], statement
            statement.recipe += filter(None, [head[3]])
            makefile.statements.append(statement)
    return makefile


def _closes(line: str, rule: Statement, text: str) -> bool:
    own = text[rule.start : rule.end]
    opened = len(re.findall(r"^ *ifn?(eq|def)\b", own, re.M))
    return line.strip().startswith("endif") and opened > len(re.findall(r"^ *endif\b", own, re.M))


def expand(text: str, variables: dict[str, str], used: set[str] | None = None) -> str:
    """Functions become `UNKNOWN`. The names of the variables that it meets are added to `used`."""
    room = MAX_EXPANDED_CHARS

    def value(reference: re.Match[str]) -> str:
        if reference[0] == "$$":
            return "$$"
        if not (name := reference[1]):
            return UNKNOWN
        if used is not None:
            used.add(name)
        nonlocal room
        replacement = "make" if name == "MAKE" else variables.get(name, UNKNOWN)
        room -= len(replacement)
        return replacement if room > 0 else UNKNOWN

    for _ in range(MAX_EXPANSIONS):
        text, before = _REFERENCE.sub(value, text), text
        if text == before:
            break
    return text.replace("$$", "$")
