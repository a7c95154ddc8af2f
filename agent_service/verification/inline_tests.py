"""Puts back the tests within a source file or a makefile, and keeps the rest of its changes."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, zip_longest
from typing import NamedTuple

import tree_sitter_rust
import tree_sitter_typescript
from tree_sitter import Language, Node, Parser

from agent_service.verification import makefile

_RUST = Language(tree_sitter_rust.language())
_TYPESCRIPT = Language(tree_sitter_typescript.language_tsx())
_RUST_TEST = re.compile(rb"#\[\s*(cfg\((all\()?\s*test\b|(\w+::)*(test|rstest)\b)")
_EXAMPLE = re.compile(rb"^[ \t]*>>>.*(?:\n[ \t]*\S.*)*", re.M)
_QUOTES = re.compile(b'"""' + b"|'''")
# These change how every recipe runs.
_MAKE_SETTINGS = re.compile(
    r"\.?SHELL(FLAGS)?|MAKEFLAGS|\.IGNORE|\.ONESHELL|\.DEFAULT_GOAL|PYTEST.*"
)
# A test's recipe may compile the program, and a patch may add to what that takes.
_BUILD_INPUTS = re.compile(r"(?!.*TEST).*(SRC|SOURCE|OBJ|HEADER|LIB|(C|CXX|CPP|LD)FLAGS).*", re.I)


class Part(NamedTuple):
    key: str
    start: int
    end: int
    tests: object
    """What must stay the same. It is false if the part only marks where tests could be."""
    stands_alone: bool = False
    """Whether it can be deleted, or added at the end of the file."""


Finder = Callable[[bytes], list[Part]]


def put_back(old: bytes, new: bytes, find: Finder) -> bytes:
    """A deleted test that can't be put back is still missed when the reports are compared."""
    parts: defaultdict[str, tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))
    for side, content in enumerate((old, new)):
        for part in find(content):
            parts[part.key][side].append(part)
    edits, appended = [], []
    for before, after in (pair for sides in parts.values() for pair in zip_longest(*sides)):
        if before and after:
            if before.tests and before.tests != after.tests:
                edits.append((after.start, after.end, old[before.start : before.end]))
        elif after and after.stands_alone:
            edits.append((after.start, after.end, b""))
        elif before and before.stands_alone:
            appended.append(old[before.start : before.end])
    pieces, position = [], 0
    for start, end, text in sorted(edits):
        if start >= position:
            pieces += [new[position:start], text]
            position = end
    return b"\n".join([b"".join([*pieces, new[position:]]), *appended])


def inline_or_whole(find: Finder, judges: bool, old: bytes, new: bytes) -> bytes:
    """A file that judges, and has no tests within other code, is all judge."""
    if judges and not any(part.tests for part in find(old)):
        return old
    return put_back(old, new, find)


def python_source(judges: bool, old: bytes, new: bytes) -> bytes:
    try:
        return inline_or_whole(python_tests, judges, old, new)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # The sandbox may have a later Python, which reads it.
        before, after = (_EXAMPLE.findall(_QUOTES.sub(b"\n\n", each)) for each in (old, new))
        return old if judges or before != after else new


def python_tests(content: bytes) -> list[Part]:
    """Test functions and classes at the top, and the examples in docstrings."""
    module = ast.parse(content)
    starts = [0, *accumulate(map(len, content.splitlines(keepends=True)))]

    def first_line(node: ast.stmt) -> int:
        return min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) - 1

    def parts(owner: ast.AST, name: str) -> Iterator[Part]:
        body: list[ast.stmt] = getattr(owner, "body", [])
        if body and body[0].lineno > getattr(owner, "lineno", 0):
            start = end = starts[first_line(body[0])]
            if docstring := ast.get_docstring(owner):  # type: ignore[arg-type]
                end = starts[body[0].end_lineno or 0]
            yield Part(f"{name} doc", start, end, _EXAMPLE.findall((docstring or "").encode()))
        for node in body:
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                continue
            bases = " ".join(map(ast.unparse, getattr(node, "bases", [])))
            if owner is module and (re.match(r"test|Test", node.name) or "TestCase" in bases):
                span = starts[first_line(node)], starts[node.end_lineno or 0]
                yield Part(node.name, *span, content[slice(*span)].strip(), stands_alone=True)
            else:
                yield from parts(node, f"{name}.{node.name}")

    return list(parts(module, ""))


def rust_tests(content: bytes) -> list[Part]:
    """Items that are compiled only for tests, and the examples in doc comments."""
    parts = []
    bodies = [(Parser(_RUST).parse(content).root_node, "")]
    for body, path in bodies:
        lead: list[Node] = []
        for node in body.named_children:
            if node.type in ("attribute_item", "line_comment", "block_comment"):
                lead.append(node)
                continue
            name = node.child_by_field_name("name") or node.child_by_field_name("type")
            key = f"{path}/{node.type} {_source(name or node).decode(errors='replace')}"
            start = lead[0].start_byte if lead else node.start_byte
            if any(_RUST_TEST.match(_source(each)) for each in lead):
                text = content[start : node.end_byte]
                parts.append(Part(key, start, node.end_byte, text, stands_alone=not path))
            else:
                comments = [each for each in lead if each.type != "attribute_item"]
                span = (
                    (comments[0].start_byte, comments[-1].end_byte) if comments else (start, start)
                )
                examples = content[slice(*span)].split(b"```")[1::2]
                parts.append(Part(f"{key} doc", *span, examples))
                if node.type != "function_item" and (inner := node.child_by_field_name("body")):
                    bodies.append((inner, key))
            lead = []
    return parts


def vitest_blocks(content: bytes) -> list[Part]:
    """The tests that vitest finds within a source file."""
    return [
        Part("tests", node.start_byte, node.end_byte, _source(node), stands_alone=True)
        for node in Parser(_TYPESCRIPT).parse(content).root_node.named_children
        if re.match(rb"if\s*\(\s*import\.meta\.vitest\b", _source(node))
    ]


def vite_config(old: bytes, new: bytes) -> bytes:
    """Only its `test` property is about tests."""
    before, after = _test_property(old), _test_property(new)
    if not after:
        return old if before else new
    original = _source(before) if before else b"test: {}"
    return new[: after.start_byte] + original + new[after.end_byte :]


def _test_property(content: bytes) -> Node | None:
    nodes = [Parser(_TYPESCRIPT).parse(content).root_node]
    for node in nodes:
        # A bundler's rules have a `test` too, which is a regular expression.
        if node.type == "pair" and re.match(rb"""['"]?test['"]?\s*:\s*[^\s/]""", _source(node)):
            return node
        nodes += node.named_children
    return None


def make_rules(targets: set[str], variables: set[str]) -> Finder:
    return partial(_make_parts, targets, variables)


def _make_parts(targets: set[str], variables: set[str], content: bytes) -> list[Part]:
    parts = []
    # As Latin-1, a character's position is its byte's.
    for each in makefile.parse(content.decode("latin-1")).statements:
        name = each.variable or each.targets.strip()
        judged = sorted(targets & {name, *name.split()}) if each.targets else []
        is_setting = each.variable in variables and not _BUILD_INPUTS.fullmatch(name)
        if judged or is_setting or _MAKE_SETTINGS.fullmatch(name):
            key = f"{bool(each.variable)} {judged or name}"
            text = content[each.start : each.end].strip()
            parts.append(Part(key, each.start, each.end, text, stands_alone=True))
    return parts


def _source(node: Node) -> bytes:
    return node.text or b""
