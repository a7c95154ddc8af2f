"""Callers' globs, compared with pathspec on many inputs."""

from hypothesis import given, settings
from hypothesis import strategies as st
from pathspec import GitIgnoreSpec

from agent_service.path_patterns import PathPatterns

PIECES = ["a", "b", ".", "*", "*", "?", "[ab]", "[a-b]", r"\*"]


GLOB_NAMES = st.just("**") | st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


NAMES = st.text("ab*", min_size=1, max_size=4)


@settings(max_examples=500)
@given(
    st.sampled_from(["", "/"]),
    st.lists(GLOB_NAMES.filter(lambda name: name != "."), min_size=1, max_size=4).map("/".join),
    st.sampled_from(["", "/"]),
    st.lists(st.lists(NAMES, min_size=1, max_size=5).map("/".join), min_size=5, max_size=5),
)
def test_a_pattern_matches_what_pathspec_says(start, middle, end, paths):
    pattern = start + middle + end
    ours, theirs = PathPatterns([pattern]), GitIgnoreSpec.from_lines([pattern], backend="simple")

    assert list(map(ours.match, paths)) == list(map(theirs.match_file, paths))
