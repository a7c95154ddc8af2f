import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from workcell_cli.terminal import literal, readable

PIECES = st.sampled_from(["\x1b", "[", "31", "m", "]52;c;", "\x07", "\x9b", "\r", "\n", "\u202e"])


@given(st.lists(PIECES | st.characters()).map("".join))
def test_no_control_character_gets_through(text):
    for shown in (literal(text), readable(text)):
        kinds = {unicodedata.category(each) for each in shown if each not in "\n\t"}
        assert not kinds & {"Cc", "Cs"}
        assert "\u202e" not in shown


def test_what_is_judged_hides_nothing():
    assert literal("rm -r x #\r\x1b[8mls") == r"rm -r x #\r\x1b[8mls"


def test_output_loses_only_its_colours():
    assert readable("\x1b[1;32m2 passed\x1b[0m ✓\r\n") == "2 passed ✓\n"
