import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workcell_cli.escapes import MAX_SEQUENCE_CHARS, EscapeFilter
from workcell_cli.shell import EscapeKeys

DRAWING = "\x1b[?1049h\x1b[2J\x1b[3;4H\x1b[38:2::1:2:3mé\r\n\x07\x1b(0q\x1b(B\x1b7\x1b[5 q\x1b[6n"
REACHING_OUT = [
    "\x1b]52;c;aGk=\x07",
    "\x1b]0;title\x1b\\",
    "\x1bP$qm\x1b\\",
    "\x1b_Ga=T\x1b\\",
    "\x1b[21t",
    "\x1b[5i",
    "\x1b[1;1;1;1;1;1*y",
    "\x1b[>1u",
    "\x9d",
    "\x05",
]
FRAGMENTS = st.sampled_from([*REACHING_OUT, DRAWING, *"\x1b[]P\\52;?tm\x07\né"])


def passed(*pieces):
    escapes = EscapeFilter()
    return "".join(map(escapes.feed, pieces))


@pytest.mark.parametrize("sequence", REACHING_OUT)
def test_only_drawing_passes_wherever_the_stream_is_cut(sequence):
    data = f"{DRAWING}{sequence}{DRAWING}".encode()
    for cut in range(len(data)):
        assert passed(data[:cut], data[cut:]) == DRAWING * 2


@given(st.lists(FRAGMENTS))
def test_dropping_a_sequence_never_joins_another(fragments):
    shown = passed(*(each.encode() for each in fragments))
    assert not re.search(r"\x1b([\]P_]|\[[ -?]*[tiy]|\Z)|[\x80-\x9f\x05]", shown)


def test_a_string_that_never_ends_does_not_hide_what_follows():
    assert passed(b"\x1b]0;" + b"x" * MAX_SEQUENCE_CHARS, b"$ ") == "$ "


@pytest.mark.parametrize(
    ("keys", "sent"),
    [(b"~.", None), (b"ls\r~.", None), (b"cd ~.", b"cd ~."), (b"~/a", b"~/a"), (b"~~.", b"~.")],
)
def test_a_tilde_is_special_only_at_the_start_of_a_line(keys, sent):
    assert EscapeKeys().feed(keys) == sent
