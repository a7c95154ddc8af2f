"""Text from a model, a command or a file stays text: it can't drive the user's terminal."""

import os
import re
import sys

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# Control characters but tab and line feed, the marks that reorder text, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def literal(text: str) -> str:
    """Hides nothing, so it suits what a person is asked to judge: a command or a diff."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def readable(text: str) -> str:
    """For output and prose: colours are dropped, and a redrawn line becomes a new one."""
    return literal(re.sub(r"\r\n?", "\n", _COLOUR.sub("", text)))


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def notify(text: str) -> None:
    print(readable(text), file=sys.stderr, flush=True)
