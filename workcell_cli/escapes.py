"""Lets a sandbox draw on the user's terminal, and nothing more.

A terminal also obeys sequences that write or read the clipboard, set the title, print, or report
what is on the screen. So an escape character is passed on only within a sequence listed here.
"""

import codecs
import re

# An unfinished sequence waits for its end up to this length, and is then shown as text.
MAX_SEQUENCE_CHARS = 64 * 1024

_PIECE = re.compile(
    r"""
      (?P<safe>
          [^\x00-\x06\x10-\x1f\x80-\x9f]+
        | \x1b\[ [0-9;:]* [@A-MPSTXZ`a-hlmnrsu]  # the cursor, erasing, scrolling and colours
        | \x1b\[ \? [0-9;]* [hlJK]  # modes, such as the mouse and the second screen
        | \x1b\[ (?: [0-9]?\ q | !p )  # the cursor's shape, and a soft reset
        | \x1b [78=>DEHMc]
        | \x1b [()] [0AB]  # line drawing
      )
    | (?P<unfinished> \x1b (?: \[ [ -?]* | [\]PX^_k] [^\x07\x1b\n]* \x1b? | [ -/]* ) \Z )
    | \x1b [\]PX^_k] [^\x07\x1b\n]* (?: \x07 | \x1b\\ )?
    | \x1b \[ [ -?]* [@-~]
    | \x1b [ -/]* [0-~]
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
# Undoes the modes that a program may have left on, and leaves the cursor where it is.
RESET = "\x1b[?1047l\x1b[!p\x1b[0m\x1b(B\x0f\x1b>\x1b[?7;25h\x1b[?1;1000;1002;1003;1004;1006;2004l"


class EscapeFilter:
    """For one stream, which may be cut anywhere."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> str:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        passed = []
        for piece in _PIECE.finditer(text):
            if piece["safe"]:
                passed.append(piece[0])
            elif piece["unfinished"] and len(piece[0]) <= MAX_SEQUENCE_CHARS:
                self._unfinished = piece[0]
        return "".join(passed)
