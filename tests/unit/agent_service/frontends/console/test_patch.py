"""The console reads git's patches, and shows each line as it is."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_service.frontends.console.task import diff, patch
from agent_service.frontends.console.task.highlight import Highlighter
from tests.support import folders

LINES = "".join(f"line {number}\n" for number in range(20))
BEFORE = {"a b/c": "--- x\n", "gone": "bye\n", "moved": LINES, 'é"\n': "one"}
AFTER = {"a b/c": "++ y\ndiff --git a/z b/z\n", "blob": b"\0", "here": f"{LINES}end\n", 'é"\n': "2"}


@pytest.fixture(scope="module")
def made_by_git(tmp_path_factory):
    folder = folders.repository(tmp_path_factory.mktemp("patched"), BEFORE)
    folders.git(folder, "rm", "--quiet", "gone", "moved")
    folders.git(folders.write(folder, AFTER), "add", "--all")
    return folders.git(folder, "diff", "--cached", "--binary", "--no-renames", "--full-index")


def read(data, size):
    reader = patch.PatchReader()
    for start in range(0, len(data), size):
        reader.feed(data[start : start + size])
    return reader.finish(), reader.files_left_out


@given(size=st.integers(1, 2000))
def test_a_patch_may_be_cut_anywhere(made_by_git, size):
    files, _ = read(made_by_git, size)

    assert [(f.path, f.status, f.additions, f.deletions, f.is_binary) for f in files] == [
        ("a b/c", "modified", 2, 1, False),
        ("blob", "added", 0, 0, True),
        ("gone", "deleted", 0, 1, False),
        ("here", "renamed", 1, 0, False),
        ('é"\n', "modified", 1, 1, False),
    ]
    assert files == read(made_by_git, len(made_by_git))[0]


def test_what_passes_a_limit_is_counted_and_not_kept(made_by_git, monkeypatch):
    monkeypatch.setattr(patch, "MAX_FILES", 4)
    monkeypatch.setattr(patch, "MAX_FILE_BYTES", 300)

    files, left_out = read(made_by_git, 100)

    assert left_out == 2
    assert [file.path for file in files if file.hunks is None] == ["here"]


def test_lines_are_numbered_on_each_side():
    lines = diff.parse("--- a\n+++ b\n@@ -7,2 +9,2 @@\n same\n--- old\n+++ new\n\\ No newline\n")

    assert [(line.kind, line.old, line.new) for line in lines] == [
        ("hunk", None, None),
        ("same", 7, 9),
        ("removed", 8, None),
        ("added", None, 10),
        ("note", None, None),
    ]


@given(
    st.lists(st.tuples(st.sampled_from("+- "), st.text("<>&\"'`#/*\\ab(1 ", max_size=12))),
    st.sampled_from(["a.py", "a.html", "a.js", "a.sh", "a.yml", "a"]),
)
def test_colours_never_change_a_line(lines, path):
    hunk = "@@ -1 +1 @@\n" + "".join(f"{sign}{text}\n" for sign, text in lines)

    _, *shown = (line for run in diff.render(hunk, path, Highlighter()).runs for line in run)

    bare = [re.sub(r'<span class="[-\w ]+">|</span>', "", str(line.html)) for line in shown]
    assert "<" not in "".join(bare)
    assert list(map(html.unescape, bare)) == [text for _, text in lines]


@pytest.mark.parametrize(
    ("path", "context"),
    [
        ("a.py", ["", '    """']),
        ("a.py", ['    """']),
        ("a.py", ['    It is not known."""']),
        ("a.py", ["def f():", '    """', "    It is not known.", '    """']),
        ("a.py", ['    """', "    It is not known.", '    """']),
        ("a.py", ['    """It is not known."""']),
        ("a.py", ["    query = r'''", "    it is not known", "    '''"]),
        ("A.java", [" * It is not known if it's new.", " */"]),
        ("a.js", ["/* It is not known", "if it's new. */"]),
    ],
)
def test_a_hunk_may_begin_inside_a_docstring_or_a_comment(path, context):
    hunk = "@@ -9 +9 @@\n" + "".join(f" {line}\n" for line in context) + "+    return 1\n"

    *before, added = (line for run in diff.render(hunk, path, Highlighter()).runs for line in run)

    assert '<span class="t-keyword">return</span>' in added.html
    assert not any("t-keyword" in line.html for line in before if "known" in line.text)
