"""Colours source code, line by line, within a time limit."""

import time
from functools import cache
from pathlib import PurePosixPath

from markupsafe import Markup
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from agent_service.frontends.console.task import excerpts
from agent_service.frontends.console.text import literal
from agent_service.isolation import TooCostlyError, run_isolated

Spans = list[tuple[str, str]]
"""One line, as pieces of text that each follow their CSS class."""

# Lexers are regular expressions, which some input makes slow. Past these limits, text is plain.
MAX_SECONDS = 1.0
MAX_LINE_CHARS = 500
MAX_CHARS = 100_000
# One match can take minutes, and only the end of its process stops it.
MAX_CPU_SECONDS = 2.0

# Pygments has hundreds more, of which few have had as much hostile input as these.
_NAMES = {
    "bash": "sh shell zsh",
    "c": "h",
    "cpp": "cc cxx hpp c++",
    "csharp": "cs",
    "css": "",
    "diff": "patch",
    "docker": "dockerfile",
    "go": "golang",
    "html": "htm",
    "ini": "cfg",
    "java": "",
    "javascript": "js mjs cjs jsx",
    "json": "ipynb",
    "kotlin": "kt kts",
    "lua": "",
    "make": "makefile mk",
    "php": "",
    "protobuf": "proto",
    "python": "py pyi",
    "ruby": "rb gemfile",
    "rust": "rs",
    "scala": "",
    "scss": "",
    "sql": "",
    "swift": "",
    "terraform": "tf",
    "toml": "",
    "typescript": "ts mts cts tsx",
    "xml": "svg",
    "yaml": "yml",
}
_LANGUAGES = {name: lexer for lexer, names in _NAMES.items() for name in (lexer, *names.split())}
_CLASSES = {
    Token.Comment: "t-comment",
    Token.Comment.Preproc: "t-keyword",
    Token.Generic.Deleted: "t-keyword",
    Token.Generic.Inserted: "t-tag",
    Token.Keyword: "t-keyword",
    Token.Keyword.Constant: "t-constant",
    Token.Name.Attribute: "t-constant",
    Token.Name.Builtin: "t-constant",
    Token.Name.Class: "t-name",
    Token.Name.Decorator: "t-name",
    Token.Name.Function: "t-name",
    Token.Name.Tag: "t-tag",
    Token.Number: "t-constant",
    Token.Operator.Word: "t-keyword",
    Token.String: "t-string",
}


def language_of(path: str) -> str:
    file = PurePosixPath(path)
    return file.suffix.removeprefix(".") or file.name


class Highlighter:
    """For one piece of a page, whose code shares the time limit."""

    def __init__(self) -> None:
        self._seconds_left = MAX_SECONDS

    def lines(self, lines: list[str], language: str, *, is_excerpt: bool = False) -> list[Spans]:
        plain = [[("", line)] for line in lines]
        known = _LANGUAGES.get(language.lower())
        if not known or not lines or self._seconds_left <= 0 or sum(map(len, lines)) > MAX_CHARS:
            return plain
        text = "".join(f"{line}\n" if len(line) <= MAX_LINE_CHARS else "\n" for line in lines)
        opening = excerpts.opening(text, known) if is_excerpt else ""
        try:
            coloured, self._seconds_left = run_isolated(
                MAX_CPU_SECONDS, _lexed, f"{opening}\n{text}", known, self._seconds_left
            )
        except TooCostlyError:
            coloured, self._seconds_left = [], 0
        # Whatever a lexer did, a line never shows other text than its own.
        for index, (line, spans) in enumerate(zip(lines, coloured[1:], strict=False)):
            if "".join(piece for _, piece in spans) == line:
                plain[index] = spans
        return plain

    def block(self, code: str, language: str) -> Markup:
        return Markup("\n").join(map(to_html, self.lines(code.split("\n"), language)))


def to_html(spans: Spans) -> Markup:
    return Markup(
        "".join(
            f'<span class="{style}">{literal(text)}</span>' if style else literal(text)
            for style, text in spans
        )
    )


def _lexed(text: str, language: str, seconds: float) -> tuple[list[Spans], float]:
    """The lines that it got to in that much processor time, and the time that is left."""
    lexer = _lexer(language)
    deadline = time.process_time() + seconds
    coloured: list[Spans] = [[]]
    for _, token, value in lexer.get_tokens_unprocessed(text):
        if time.process_time() > deadline:
            break
        style = _class_of(token)
        for index, piece in enumerate(value.split("\n")):
            if index:
                coloured.append([])
            if piece:
                coloured[-1].append((style, piece))
    return coloured, deadline - time.process_time()


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, startinline=True)  # a hunk of PHP has no `<?php`


@cache
def _class_of(token: tuple[str, ...]) -> str:
    classes: dict[tuple[str, ...], str] = {tuple(key): name for key, name in _CLASSES.items()}
    return classes.get(token) or (_class_of(token[:-1]) if token else "")
