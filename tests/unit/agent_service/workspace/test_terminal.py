"""What a terminal would show of a command's output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_service.workspace.terminal import MAX_PADDING_CHARS, render


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("a\r\nb\r\r\n", "a\nb\n"),
        ("10%\r20%\r", "20%"),
        ("loading...\rdone      \n", "done\n"),
        ("longer\rab", "abnger"),
        ("wait |\b/\b-\bok", "wait ok"),
        ("old\x1b[2K\x1b[1Gnew", "new"),
        ("abcdef\x1b[3D\x1b[K!", "abc!"),
        ("abc\x1b[2D\x1b[1K", "  c"),
        ("a 1\nb 1\n\x1b[2Aa 2\nb 2\n", "a 2\nb 2\n"),
        ("kept\na\nb\n\x1b[2F\x1b[Jc\n", "kept\nc\n"),
        ("\x1b[?25lname\x1b[10Gok\x1b[?25h", "name     ok"),
        ("n: \x1b71\x1b82", "n: 2"),
        ("error\n\x1b[2J\x1b[3J\x1b[Hwatching\x1bcagain", "error\nwatching\nagain"),
        ("\x1b]0;title\x07\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\\x1b(B\x1b[m", "link"),
        ("tab\tand space \n\0", "tab\tand space \n\0"),
    ],
)
def test_controls_have_their_effect(output, shown):
    assert render(output) == shown


controls = ["\r", "\n", "\b", "\x1b", "\x1b[", "\x1b7", "\x1b8", "999999", "2", ";", *"ABCDGHJKm"]


@given(st.lists(st.sampled_from(controls) | st.text(max_size=3)).map("".join))
def test_any_output_is_rendered_within_bounds_and_keeps_its_last_line(output):
    shown = render(f"{output}\n\x1b[Hthe end")

    assert shown.endswith("the end") and not {"\r", "\b"} & set(shown)
    assert len(shown) <= len(output) + MAX_PADDING_CHARS + 10
