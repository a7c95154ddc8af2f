"""Makes any text fit to show: short enough, valid for protobuf, and never taken for a tag."""

import re
from collections.abc import Iterable

MAX_OUTPUT_CHARS = 30_000
QUOTED_CHARS = 1500
INSTRUCTIONS_TAG = "project_instructions"


def head_and_tail(text: str, limit: int, hint: str = "") -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    note = f"{len(text) - 2 * half:,} characters left out" + (f"; {hint}" if hint else "")
    return f"{text[:half]}\n[... {note} ...]\n{text[-half:]}"


def valid_text(text: str) -> str:
    """JSON can carry half a surrogate pair, and protobuf can't."""
    return text.encode(errors="replace").decode()


def bullets(commands: Iterable[str]) -> str:
    return "\n".join(f"- `{command}`" for command in commands)


def fenced(text: str) -> str:
    """As a block of Markdown that the text itself can't close."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def without_instruction_tags(text: str) -> str:
    """For what a user message quotes: there, the model takes that tag for the project's word."""
    return re.sub(rf"<(?=\s*+/?\s*+{INSTRUCTIONS_TAG})", "&lt;", text, flags=re.IGNORECASE)
