"""Callers' globs mean what they mean to git, and none takes long."""

import pytest

from agent_service.path_patterns import PathPatterns, check_size
from workcell.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("patterns", "matched", "others"),
    [
        (["tests/", "!tests/new.py"], ["tests/a.py", "x/tests/b", "tests/"], ["tests/new.py"]),
        (["!tests/a.py", "tests/"], ["tests/a.py"], ["tests"]),
        (["*.py", "!src/"], ["src/a.py"], ["src/a.js"]),
        (["/workspace/a", "./b"], ["a", "b/c", "./a"], ["x/a", "x/b"]),
        (["."], ["a", "a/b"], []),
        (["", "# a", "[a", "b  ", r"\#c"], ["b", "#c"], ["# a", "[a", "a"]),
        (["[!a]x", "[]^-]y"], ["bx", "]y", "^y", "-y"], ["ax", "d/x", "ay"]),
        (["tests/"], ["a\nb/tests/c", "\udcff/tests/c"], []),
    ],
)
def test_a_list_follows_gitignore(patterns, matched, others):
    assert [path for path in matched + others if PathPatterns(patterns).match(path)] == matched


@pytest.mark.parametrize("pattern", ["a\\", "!", "[z-a]"])
def test_a_broken_pattern_is_refused(pattern):
    with pytest.raises(InvalidArgumentError, match="not valid"):
        PathPatterns([pattern])


def test_ranges_that_are_slow_to_compile_are_refused():
    check_size("paths", ["[一-龥]*"])
    with pytest.raises(InvalidArgumentError, match="ranges in paths"):
        check_size("paths", ["[" + "a-\uffff" * 1000 + "]"])


@pytest.mark.parametrize(
    ("pattern", "path"), [("*a" * 100 + "*b", "a" * 250), ("**/a/" * 100 + "b", "a/" * 1000 + "a")]
)
def test_wildcards_do_not_multiply(pattern, path):
    """With backtracking, neither would end in a lifetime."""
    assert not PathPatterns([pattern]).match(path)
    assert PathPatterns([pattern]).match(path[:-1] + "b")
