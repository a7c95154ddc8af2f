"""The three-way merge that keeps a setup's edits out of snapshots."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_service.guest.workspace.merge import merge


@pytest.mark.parametrize(
    ("untouched", "set_up", "edited", "expected"),
    [
        ("f(t='', d=1)\n", "f(t='k-1', d=1)\n", "f(t='k-1', d=2)\n", "f(t='', d=2)\n"),
        ("t = X\n", "t = key\n", "t = env()\n", "t = env()\n"),
        ("t = X\na\nb\n", "t = key\na\nb\n", "a\nb\nt = key\n", "a\nb\nt = X\n"),
        ("t = X\na\n", "t = key\na\n", "a\n", "a\n"),
        ("a\n", "a\nk1\nk2\n", "a\nk1\nnew\nk2\nend\n", "a\nnew\nend\n"),
        ("a\nb\n", "a\r\nb\r\n", "a\r\nc\r\n", "a\nc\n"),
        ("t = X\n", "t = key\n", "if y:\n    t = key\n", "if y:\n    t = X\n"),
    ],
)
def test_only_the_later_edit_is_merged(untouched, set_up, edited, expected):
    assert merge(set_up.encode(), untouched.encode(), edited.encode()).decode() == expected


@given(st.lists(st.sampled_from(["", "ours", "theirs", "both", "add ours", "add theirs", "drop"])))
def test_a_merge_has_each_sides_changes_and_no_others(plan):
    def version(*sides):
        lines = []
        for number, change in enumerate(plan):
            left = f"our{number}" if "ours" in sides and change in ("ours", "both") else "left"
            right = f"their{number}" if "theirs" in sides and change in ("theirs", "both") else "r"
            if not (change == "drop" and "theirs" in sides):
                lines.append(f"{left} line{number} {right}\n")
            if change.removeprefix("add ") in sides and change.startswith("add "):
                lines.append(f"added{number}\n")
            lines.append(f"gap{number}\n")
        return "".join(lines).encode()

    assert merge(version(), version("ours"), version("theirs")) == version("ours", "theirs")
