"""Splits a shell script into its simple commands."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from agent_service.isolation import TooCostlyError, run_isolated

T = TypeVar("T")

UNKNOWN = "\0"
"""Stands in a word for what only running the script would show."""
MAX_WORD_CHARS = 4096
MAX_WORD_DEPTH = 16
# The parser's recovery from errors is quadratic in time and in memory. Fuzzing found no script
# within these bounds that takes it over 3 ms, and one of 12 kB that takes 2 GB.
QUICK_CHARS, QUICK_SYMBOLS = 512, 40
MAX_CPU_SECONDS = 5
# The words of a command that is nested in others are part of theirs too.
MAX_EXPANSION, MIN_ROOM_CHARS = 32, 32 * 1024

_BASH = Language(tree_sitter_bash.language())
_SYMBOL = re.compile(r"[^\w ./-]")
_EXPANSIONS = ("simple_expansion", "expansion")
_COMMANDS = ("command", "declaration_command", "unset_command", "variable_assignments")
_HARMLESS_REDIRECT = re.compile(r"^\d?>&\d|^[\d&]?> */dev/null\b")


class SimpleCommand(NamedTuple):
    words: list[str]
    is_captured: bool
    """Whether its output goes to another command or a file, which may be what judges it."""


def is_quick_to_parse(script: str) -> bool:
    """If not, the functions below wait for another process."""
    return len(script) <= QUICK_CHARS and len(_SYMBOL.findall(script)) <= QUICK_SYMBOLS


def simple_commands(script: str) -> list[SimpleCommand]:
    """In the order written, with quotes removed, and variables replaced where they are known."""
    try:
        return _within_bounds(_simple_commands, script)
    except TooCostlyError:
        return [SimpleCommand(words, False) for words in _split_at_operators(script) if words]


def written_commands(script: str) -> list[list[str]]:
    """Everything that the script would run or set, with quotes removed, and nothing expanded.

    A redirection to or from a file is given as its command once more, with that at the end.
    """
    try:
        return _within_bounds(_written_commands, script)
    except TooCostlyError:
        return _split_at_operators(script)


def _within_bounds(split: Callable[[str], T], script: str) -> T:
    if is_quick_to_parse(script):
        return split(script)
    return run_isolated(MAX_CPU_SECONDS, split, script)


def _simple_commands(script: str) -> list[SimpleCommand]:
    commands: list[SimpleCommand] = []
    variables: dict[str, str] = {}
    for node, is_captured in _walk(_parse(script)):
        if node.type == "variable_assignment":
            name, value = node.child_by_field_name("name"), node.child_by_field_name("value")
            if name and value:
                variables[_source(name)] = _word(value, variables)[:MAX_WORD_CHARS]
        elif node.type == "command" and (name := node.child_by_field_name("name")):
            words = []
            for part in (*name.named_children, *node.children_by_field_name("argument")):
                word = _word(part, variables)
                words += word.split() if part.type in _EXPANSIONS else [word]
            if words:
                commands.append(SimpleCommand(words, is_captured))
    return commands


def _written_commands(script: str) -> list[list[str]]:
    commands: list[list[str]] = []
    room = MIN_ROOM_CHARS + MAX_EXPANSION * len(script)
    for words in _written(_parse(script)):
        commands.append(words)
        if (room := room - sum(map(len, words))) < 0:
            return _split_at_operators(script)
    return commands


def _written(root: Node) -> Iterator[list[str]]:
    last, last_end = list[str](), 0
    for node, _ in _walk(root):
        if node.type in _COMMANDS:
            parts = (part for part in node.children if not part.type.endswith("_redirect"))
            last, last_end = list(map(_written_word, parts)), node.end_byte
            yield last
        elif node.type == "variable_assignment" and node.end_byte > last_end:
            yield [_written_word(node)]
        elif node.type == "for_statement":  # which sets a variable
            yield list(map(_source, node.children[:2]))
        elif node.type == "file_redirect":
            yield [*last, *_HARMLESS_REDIRECT.sub("", _source(node)).split()]
        elif node.is_error or _has_substitution(node):
            yield from _split_at_operators(_source(node))


def _written_word(node: Node) -> str:
    word = _word(node.children[0] if node.type == "command_name" else node, {})
    return re.sub("[\"']", "", _source(node)) if UNKNOWN in word or "$" in _source(node) else word


def _has_substitution(heredoc: Node) -> bool:
    """In a here-document, the grammar misses some of those that the shell would run."""
    text = _source(heredoc) if heredoc.type == "heredoc_redirect" else ""
    return bool(re.match(r"\d*<<-? *\w+(?![\w'\"\\])", text) and re.search(r"`|\$\(", text))


def _split_at_operators(text: str) -> list[list[str]]:
    """For what has no syntax tree. It errs towards seeing a command."""
    return [part.split() for part in re.split("[;&|()`\n]", text)]


def _parse(script: str) -> Node:
    return Parser(_BASH).parse(script.encode(errors="replace")).root_node


def _walk(root: Node) -> Iterator[tuple[Node, bool]]:
    stack = [(root, False)]
    while stack:
        node, is_captured = stack.pop()
        yield node, is_captured
        children = node.named_children
        for child in reversed(children):
            stack.append((child, is_captured or _captures(node, child, children[-1])))


def _captures(parent: Node, child: Node, last: Node) -> bool:
    if parent.type == "pipeline":
        return child != last and not _source(last).startswith("tee ")
    if parent.type == "redirected_statement":
        return bool(re.match(r"1?>>? *(?! |&|/dev/)", _source(last)))
    return parent.type in ("command_substitution", "process_substitution")


def _word(node: Node, variables: dict[str, str], depth: int = 0) -> str:
    text, parts = _source(node), node.named_children
    if node.type in ("word", "number"):
        return re.sub(r"\\(.)", r"\1", text)
    if node.type == "string_content":
        return re.sub(r'\\([$`"\\])', r"\1", text)
    if node.type == "raw_string":
        return text[1:-1]
    if node.type == "string" and not any(part.type != "string_content" for part in parts):
        return re.sub(r'\\([$`"\\])', r"\1", text[1:-1])
    if depth >= MAX_WORD_DEPTH or not parts:
        return UNKNOWN
    if node.type in ("string", "concatenation"):
        return "".join(_word(part, variables, depth + 1) for part in parts)
    if node.type in _EXPANSIONS:
        has_default = len(parts) > 1 and re.match(r"\$\{\w+:?[-=]", text)
        default = _word(parts[1], variables, depth + 1) if has_default else UNKNOWN
        return variables.get(_source(parts[0]), default)
    return UNKNOWN


def _source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
