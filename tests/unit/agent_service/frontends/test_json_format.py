"""Requests as JSON, whatever a caller sends."""

from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from agent_service.frontends.json_format import from_json, to_json
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

KINDS = (pb.RunTaskRequest, pb.Workspace, pb.Budget, pb.ClientTool, pb.PermissionRule)
NAMES = sorted({"text_files", *(name for k in KINDS for name in k.DESCRIPTOR.fields_by_name)})
SCALARS = (
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 1, 2**64, 10**400, 1.5, 1e400, "ask", "1s", "1e999s", "AA==", "\ud800"])
    | st.text(max_size=3)
)


def objects(values):
    return st.dictionaries(st.sampled_from(NAMES), values, max_size=2)


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | objects(inner), max_leaves=4))
def test_any_value_of_any_field_is_a_request_or_a_refusal(value):
    for name in pb.RunTaskRequest.DESCRIPTOR.fields_by_name:
        with suppress(InvalidArgumentError):
            assert isinstance(from_json(pb.RunTaskRequest, {name: value}), pb.RunTaskRequest)


@given(st.binary(), st.text())
def test_bytes_and_text_arrive_as_they_were_sent(data, text):
    encoded = to_json(pb.Patch(diff=data))["diff"]
    workspace = from_json(pb.Workspace, {"files": {"a": encoded}, "text_files": {"b": text}})

    assert workspace.files == {"a": data, "b": text.encode()}
