"""Splits a shell script into its simple commands."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

UNKNOWN = "\0"
"""Stands in a word for what only running the script would show."""
MAX_WORD_CHARS = 4096
MAX_WORD_DEPTH = 16

_BASH = Language(tree_sitter_bash.language())
_EXPANSIONS = ("simple_expansion", "expansion")


class Command(NamedTuple):
    words: list[str]
    is_captured: bool
    """Whether its output goes to another command or a file, which may be what judges it."""


def simple_commands(script: str) -> list[Command]:
    """In the order written, with quotes removed, and variables replaced where they are known."""
    commands: list[Command] = []
    variables: dict[str, str] = {}
    for node, is_captured in _walk(Parser(_BASH).parse(script.encode(errors="replace")).root_node):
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
                commands.append(Command(words, is_captured))
    return commands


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
