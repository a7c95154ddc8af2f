"""Counting the values in a request without parsing it."""

import json

import pytest
from google.protobuf.struct_pb2 import Struct
from hypothesis import given
from hypothesis import strategies as st

from workcell._server import request_size
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

TEXTS = st.text('a,[{"\\ \u2222', max_size=6)


JSON = st.recursive(
    st.booleans() | TEXTS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=4) | st.dictionaries(TEXTS, inner, min_size=1)
    ),
    max_leaves=20,
)


def values_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return sum(1 + values_in(each) for each in inner)


@given(JSON, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(1, 9))
def test_json_values_are_counted_exactly_wherever_it_is_cut(value, encoding, size):
    body, count = json.dumps([value], ensure_ascii=False).encode(encoding), values_in([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(request_size, "SLICE_BYTES", size)
        request_size.check_json(body, count)
        with pytest.raises(InvalidArgumentError):
            request_size.check_json(body, count - 1)


@given(JSON, st.binary(max_size=8))
async def test_counting_refuses_no_message_that_protobuf_takes(value, image):
    schema = Struct()
    schema["values"] = [value, 0.5] * 60
    request = pb.RunTaskRequest(output_schema=schema, images=[image], at_sequence=2**64 - 1)
    newer = request.SerializeToString() + b"\xfd\x7f" + bytes(4)  # a field that is not known

    assert (await request_size.parse_message(pb.RunTaskRequest, newer)).output_schema == schema
