import re

from hypothesis import given
from hypothesis import strategies as st

from sandbox_service.previews.names import Labels, Preview

LABELS = Labels(bytes(32))
PREVIEWS = st.builds(
    Preview,
    st.binary(min_size=12, max_size=12).map(bytes.hex),
    st.integers(1, 65535),
    st.integers(0, 2**32 - 1),
)


@given(PREVIEWS)
def test_a_label_is_valid_in_dns_is_new_each_time_and_gives_its_preview(preview):
    label = LABELS.new(preview)

    assert re.fullmatch(r"[a-z2-7]{63}", label) and label != LABELS.new(preview)
    assert LABELS.read(label) == preview
    assert Labels(b"\1" * 32).read(label) is None


def test_no_label_with_another_character_is_read():
    label = LABELS.new(Preview("ab" * 12, 80, 1))
    letters = "abcdefghijklmnopqrstuvwxyz234567"
    altered = {label[:n] + new + label[n + 1 :] for n in range(63) for new in letters} - {label}

    assert not any(map(LABELS.read, altered))


@given(st.text())
def test_any_other_text_is_no_preview(text):
    assert LABELS.read(text) is None
