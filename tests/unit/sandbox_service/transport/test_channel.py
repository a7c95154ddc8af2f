"""Properties of the frames, and of the service's end of the channel."""

from itertools import pairwise
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_service.guest import frames
from sandbox_service.transport.channel import Channel

whole_frames = st.tuples(
    st.sampled_from([frames.OPEN, frames.END, frames.DATA, frames.EOF, frames.CREDIT]),
    st.integers(0, 2**32 - 1),
    st.binary(max_size=300),
)
cuts = st.lists(st.integers(0, 3000))


def pieces(data, cuts):
    return [data[a:b] for a, b in pairwise([0, *sorted(cuts), max([len(data), *cuts])])]


@given(st.lists(whole_frames, max_size=10), cuts)
def test_frames_survive_any_chunking(sent, cuts):
    reader, wire = frames.FrameReader(), b"".join(frames.encode(*frame) for frame in sent)
    assert [frame for piece in pieces(wire, cuts) for frame in reader.feed(piece)] == sent


@given(st.integers(0, 3 * frames.MAX_PAYLOAD_BYTES), st.floats(0, 1), st.integers(0, 12))
def test_a_greeting_gets_through_after_any_half_sent_message(length, share, header_bytes):
    message = {"text": "x" * length}
    wire = frames.encode_message(frames.OPEN, 1, message)
    [(_, _, payload)] = frames.FrameReader().feed(wire)
    assert frames.decode_message(payload) == message
    for cut in (int((len(wire) - 1) * share), header_bytes):
        reader = frames.FrameReader(skip_padding=True)
        hello = bytes(frames.PADDING_BYTES) + frames.encode(frames.HELLO, 0, b"nonce")
        assert reader.feed(wire[:cut]) + reader.feed(hello) == [(frames.HELLO, 0, b"nonce")]


def test_an_endless_message_is_refused():
    reader, part = frames.FrameReader(), bytes(frames.MAX_PAYLOAD_BYTES)
    with pytest.raises(frames.ProtocolError):
        for _ in range(frames.MAX_MESSAGE_BYTES // len(part)):
            reader.feed(frames.encode(frames.PART, 1, part))


def greeted_channel():
    channel, transport = Channel(is_new=True), Mock()
    transport.is_closing.return_value, transport.get_write_buffer_size.return_value = False, 0
    channel.connection_made(transport)
    [(_, _, nonce)] = frames.FrameReader().feed(transport.write.call_args.args[0])
    channel.data_received(b"stale" + nonce[:5])
    channel.data_received(nonce[5:])
    assert channel.greeted.is_set()
    return channel


hostile_payloads = st.binary(max_size=20) | st.sampled_from(
    [
        b"",
        b"{}",
        b"[]",
        b'{"refusal": 1}',
        b'{"refusal": ["a", "b", "c"]}',
        b"[" * 9000,
        b"\xff" * 9,
    ]
)
hostile_frames = st.builds(frames.encode, st.integers(0, 11), st.integers(0, 3), hostile_payloads)


@given(st.lists(hostile_frames | st.binary(max_size=30), max_size=12), cuts)
def test_no_bytes_from_a_guest_raise_and_a_stray_frame_aborts_the_channel(said, cuts):
    channel = greeted_channel()
    channel.open({}), channel.open({})
    stray = frames.encode(frames.DATA, 9, bytes(frames.MAX_PAYLOAD_BYTES))
    for piece in pieces(b"".join([*said, stray, stray]), cuts):
        channel.data_received(piece)
    assert channel.violation and channel.closed.is_set()


@pytest.mark.parametrize("size", [1, 1000, frames.MAX_PAYLOAD_BYTES])
def test_a_guest_may_fill_the_window_and_no_more(size):
    channel, payload = greeted_channel(), bytes(size)
    channel.open({})
    frame = frames.encode(frames.DATA, 1, payload)
    channel.data_received(frame * (frames.WINDOW_BYTES // frames.cost(payload)))
    assert not channel.violation
    channel.data_received(frame)
    assert channel.violation
