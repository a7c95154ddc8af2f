"""Each RPC's verb and path. They follow from its name and messages, unless they are listed here."""

import re

from google.protobuf.descriptor import MethodDescriptor
from pydantic.alias_generators import to_snake

from workcell.agent.v1 import agent_pb2
from workcell.sandbox.v1 import sandbox_pb2

SERVICES = (
    agent_pb2.DESCRIPTOR.services_by_name["AgentService"],
    sandbox_pb2.DESCRIPTOR.services_by_name["SandboxService"],
)
RPCS: dict[str, MethodDescriptor] = {rpc.name: rpc for each in SERVICES for rpc in each.methods}

_LISTED = {
    "RunTask": ("POST", "/run-task"),
    "WatchTask": ("GET", "/tasks/{task_id}/events"),
    "SendMessage": ("POST", "/tasks/{task_id}/steer"),
    "AnswerToolCall": ("POST", "/tasks/{task_id}/answer"),
    "UploadArtifact": ("POST", "/artifacts"),
    "ReadArtifact": ("GET", "/artifacts/{artifact_id}"),
    "ListNotes": ("GET", "/governance-notes/{proposal_id:path}"),
    "ListMemoryEntries": ("GET", "/memory/{memory:path}"),
    "DeleteMemoryEntry": ("DELETE", "/memory/{memory:path}/{entry_id}"),
    "ClearCache": ("DELETE", "/cache"),
    "SetModels": ("PATCH", "/models"),
    # A file's path is in the query, where no browser or proxy rewrites its dots and slashes.
    "ReadFile": ("GET", "/sandboxes/{sandbox_id}/file"),
    "WriteFile": ("PUT", "/sandboxes/{sandbox_id}/file"),
    "DownloadArchive": ("GET", "/sandboxes/{sandbox_id}/archive"),
    "UploadArchive": ("PUT", "/sandboxes/{sandbox_id}/archive"),
    "ListDirectory": ("GET", "/sandboxes/{sandbox_id}/directory"),
    "CreateScopedToken": ("POST", "/scoped-tokens"),
}
_PARENTS = {"sandbox_id": "/sandboxes/{sandbox_id}", "task_id": "/tasks/{task_id}"}


def route_of(rpc: MethodDescriptor) -> tuple[str, str]:
    """Get, List, Create and Delete work on collections, as in Google's API guidelines."""
    if rpc.name in _LISTED:
        return _LISTED[rpc.name]
    verb, _, noun = to_snake(rpc.name).partition("_")
    fields = rpc.input_type.fields_by_name
    parent = next((path for name, path in _PARENTS.items() if name in fields), "")
    collection = _segment(noun + ("es" if noun.endswith(("s", "x")) else "s"))
    if verb in ("get", "delete") and f"{noun}_id" in fields:
        return verb.upper(), f"{collection}/{{{noun}_id}}"
    if verb in ("get", "list"):
        return "GET", parent + _segment(noun)
    if verb == "create":
        return "POST", parent + collection
    action = verb if f"{noun}_id" in fields and noun in ("sandbox", "task") else to_snake(rpc.name)
    return "GET" if is_socket(rpc) else "POST", parent + _segment(action)


def is_socket(rpc: MethodDescriptor) -> bool:
    return bool(rpc.client_streaming and rpc.server_streaming)


def is_download(rpc: MethodDescriptor) -> bool:
    return bool(rpc.server_streaming) and list(rpc.output_type.fields_by_name) == ["data"]


def is_upload(verb: str, path: str) -> bool:
    """Whether a request's body is passed on as it comes, and so may have any size."""
    return any(verb == expected and pattern.fullmatch(path) for expected, pattern in _UPLOADS)


def _segment(name: str) -> str:
    return "/" + name.replace("_", "-")


_UPLOADS = [
    (verb, re.compile(re.sub(r"{\w+}", "[^/]+", path)))
    for verb, path in (
        route_of(rpc) for rpc in RPCS.values() if rpc.client_streaming and not is_socket(rpc)
    )
]
