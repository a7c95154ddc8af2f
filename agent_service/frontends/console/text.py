"""Text from a model, a command or a file, as HTML in which no character can hide or reorder."""

import hashlib
import re

from markupsafe import Markup, escape

# Controls but tab and line feed, the marks that reorder text, and undecodable bytes.
_UNSAFE = "\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\U000e0000-\U000e007f"
# Unicode's other default-ignorable characters, and what passes for a space. Prose needs some.
_INVISIBLE = (
    "\xa0\xad\u034f\u061c\u115f\u1160\u1680\u17b4\u17b5\u180b-\u180f\u2000-\u200f\u202f"
    "\u205f-\u206f\u2800\u3000\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb"
    "\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0080-\U000e0fff"
)
_IN_PROSE = re.compile(f"[{_UNSAFE}]+")
_IN_CODE = re.compile(f"[{_UNSAFE}{_INVISIBLE}]+")
_IN_NAME = re.compile(f"[\t\n{_UNSAFE}{_INVISIBLE}]+")
_TERMINAL_SEQUENCE = re.compile(r"\x1b\[[0-9;:?]*[A-Za-z]")


def literal(text: str) -> Markup:
    """Hides nothing, so it suits what a person has to judge: a command or a diff."""
    return _marked(text, _IN_CODE)


def one_line(text: str) -> Markup:
    """The same for a path or a test's name, which stays on one line."""
    return _marked(text, _IN_NAME)


def prose(text: str) -> Markup:
    """Leaves alone the joiners and spaces that emoji and many scripts are written with."""
    return _marked(text.replace("\r\n", "\n"), _IN_PROSE)


def plain(text: str) -> str:
    """For a title or live output, which take no HTML. Colours go, and a redrawn line is new."""
    return _IN_PROSE.sub(_spelled, re.sub(r"\r\n?", "\n", _TERMINAL_SEQUENCE.sub("", text)))


def hides_something(text: str) -> bool:
    return bool(_IN_CODE.search(text))


def anchor(text: str) -> str:
    """Stands for any text in an element's id or in a URL."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def _marked(text: str, hidden: re.Pattern[str]) -> Markup:
    # The element tells a real control character from text that only spells one.
    return Markup(
        hidden.sub(lambda run: f'<span class="control">{_spelled(run)}</span>', str(escape(text)))
    )


def _spelled(run: re.Match[str]) -> str:
    """Python keeps an undecodable byte, such as 0xE9, as the surrogate U+DCE9."""
    return run[0].encode("unicode_escape").decode().replace("\\udc", "\\x")
