"""Properties of a command's output log."""

import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_service.guest import frames
from sandbox_service.guest.output import OutputLog

writes = st.tuples(st.sampled_from([frames.DATA, frames.STDERR]), st.text(min_size=1, max_size=9))


@given(st.lists(writes, max_size=8), st.sampled_from([1, 3000]), st.integers(1, 40))
def test_output_keeps_a_head_and_a_tail_in_order(writes, scale, cap):
    output, written = OutputLog(cap * scale, tempfile.gettempdir()), []
    for kind, text in writes:
        output.append(kind, text.encode() * scale)
        written += [(kind, byte) for byte in text.encode()] * scale
    head = output.size
    output.keep_tail()
    kept = []
    while len(kept) < output.size:
        kind, data = output.read(len(kept))
        kept += [(kind, byte) for byte in data]
    assert kept == written[:head] + written[head + output.dropped :]
    assert len(kept) <= cap * scale
    assert bool(output.dropped) == (len(written) > cap * scale)
    bytes(byte for _, byte in kept).decode()


steps = st.tuples(st.sampled_from([frames.DATA, frames.STDERR]), st.integers(1, 9), st.booleans())


@settings(max_examples=25)
@given(st.lists(steps, max_size=30))
def test_what_is_read_is_what_was_written_less_what_is_counted_as_dropped(steps):
    output = OutputLog(40_000, tempfile.gettempdir(), is_endless=True)
    written, got = [], []

    def catch_up():
        while len(got) < output.size:
            kind, data = output.read(len(got))
            got.extend((kind, byte) for byte in data)
            output.note_delivered(len(got))

    for number, (kind, size, is_read) in enumerate(steps):
        output.append(kind, bytes([number]) * size * 2000)
        written += [(kind, number)] * size * 2000
        if is_read:
            catch_up()
            assert got[-1] == written[-1] and len(got) + output.dropped == len(written)
    assert set(got) <= set(written) and got == sorted(got, key=lambda each: each[1])
    assert not (output.dropped and all(is_read for *_, is_read in steps))
