"""Guesses whether a hunk begins inside a docstring or a block comment.

A patch has only three lines around a change. A lexer that took the end of a docstring for its start
would colour the prose as code, and all the code after it as a string.
"""

import re

_BLOCK_COMMENTS = {
    *("c", "cpp", "csharp", "css", "go", "java", "javascript", "kotlin", "php", "protobuf"),
    *("rust", "scala", "scss", "sql", "swift", "terraform", "typescript"),
}
_COMMENT_MARK = re.compile(r"/\*|\*/$", re.MULTILINE)
_QUOTES = re.compile(r'"""' + r"|'''")
_ASKS_FOR_A_VALUE = re.compile(r"(?:[:=(\[{,+]|\breturn|\b[rbfu]{1,2})\Z")
_STATEMENT = re.compile(
    r"\s*(?:[#@)]|(?:async|class|def|for|from|if|import|raise|return|try|while|with)\b"
    r"|[a-z_][\w.]*(?:\(|:? .*=))"
)


def opening(text: str, language: str) -> str:
    """What a lexer must read first, to be in the state in which the text begins."""
    if language in _BLOCK_COMMENTS:
        mark = _COMMENT_MARK.search(text)
        return "/*" if mark and mark[0] == "*/" else ""
    if language == "python" and (quotes := _QUOTES.search(text)):
        return quotes[0] if _ends_string(text[: quotes.start()], text[quotes.end() :]) else ""
    return ""


def _ends_string(before: str, after: str) -> bool:
    rest_of_line, _, later = after.partition("\n")
    if rest_of_line.strip(" ),") or _ASKS_FOR_A_VALUE.search(before.rstrip()[-10:]):
        return False
    if "\n" in before or before.strip():
        return True
    next_line = later.partition("\n")[0]
    return not next_line.strip() or bool(_STATEMENT.match(next_line))
