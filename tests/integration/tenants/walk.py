"""Makes a request for any RPC or route from the names of its fields."""

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass

from tests.support.sandboxes import create
from tests.support.stack import call, together
from workcell.agent import v1 as pb
from workcell.agent.v1 import agent_pb2
from workcell.errors import from_rpc_error
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1 import sandbox_pb2

AGENT = agent_pb2.DESCRIPTOR.services_by_name["AgentService"]
SANDBOX = sandbox_pb2.DESCRIPTOR.services_by_name["SandboxService"]
# What a stranger gets from each RPC that takes no id of another's.
RPCS_WITHOUT_IDS = {
    **dict.fromkeys("ListTasks ListNotes ListMemoryEntries ListSandboxes".split(), "OK"),
    "ListCheckpoints": "OK",
    **dict.fromkeys("UploadArtifact ClearCache".split(), "OK"),
    "Fetch": "PERMISSION_DENIED",  # no host is allowed, so none is looked up
    "ListSchedules": "OK",
    "ListModels": "OK",
    "SetModels": "PERMISSION_DENIED",
    "GetUsage": "OK",
    "ListSandboxUsage": "OK",
    "GetStatus": "PERMISSION_DENIED",
    "CreateConsoleLink": "OK",
}
# Lists that hold nothing that a tenant wrote.
SHARED_LISTS = {"ListModels", "ListSandboxUsage"}
PRIVATE = "the-owners-private-words"
# Ids that the service gives out. Another tenant's is NOT_FOUND.
OWNED = {"task_id", "continue_task_id", "artifact_id", "sandbox_id", "entry_id", "schedule_id"}
OWNED |= {"checkpoint_id"}
# Names that mean something only within a tenant, or beside an id above.
SCOPED = {"request_id", "proposal_id", "memory", "call_id", "exec_id", "operation_id", "run_id"}
PLAIN = {
    "goal": "Go.",
    "text": "Hello.",
    "output": "7",
    "command": "true",
    "code": "1",
    "pattern": "x",
    "port": 9,
    "size": {"rows": 24, "columns": 80},
    "edits": [{"old_string": "a", "new_string": "b"}],
    "url": "http://refused.example.com/",
    "timing": {"interval": "86400s"},
}
_ON_A_FILE = ("WriteFile", "ReadFile", "EditFile", "ReadSnapshot")


async def belongings(owner, memory="space"):
    """Gives a waiting task, and one value for each name above. All of it holds `PRIVATE`."""
    agent = owner.agent
    names = {"proposal_id": "proposal-7", "memory": memory, "exec_id": "exec-1"}
    turns = together(
        call("governance_note", proposal_id=names["proposal_id"], note=PRIVATE),
        call("remember", text=PRIVATE),
        call("lookup", key=PRIVATE),
    )
    task = agent.start(
        [turns],
        tools=["governance_note"],
        client_tools=[pb.ClientTool(name="lookup")],
        memory=names["memory"],
        labels={"about": PRIVATE},
    )
    needed = await task.until("input_needed")
    box = await create(owner.sandboxes, env={"ABOUT": PRIVATE})
    await box.output(f"echo {PRIVATE} >file", exec_id=names["exec_id"])
    snapshot = await owner.sandboxes.Snapshot(sandbox_pb.SnapshotRequest(sandbox_id=box.id))
    saving = sandbox_pb.CreateCheckpointRequest(sandbox_id=box.id, labels={"about": PRIVATE})
    checkpoint = (await owner.sandboxes.CreateCheckpoint(saving)).checkpoint
    (entry,) = (await agent.rpc("ListMemoryEntries", memory=names["memory"])).entries
    return task, names | {
        "task_id": task.id,
        "continue_task_id": task.id,
        "call_id": needed.call_id,
        "artifact_id": await agent.upload(PRIVATE.encode()),
        "entry_id": entry.id,
        "sandbox_id": box.id,
        "checkpoint_id": checkpoint.id,
        "snapshot_id": snapshot.snapshot_id,
        "schedule_id": "none-on-one-machine",
    }


def id_paths(kind, above=()):
    """Every field in a request that names something of a tenant's."""
    for field in kind.fields:
        path = (*above, field.name)
        if field.name in OWNED:
            yield path
        elif field.name.endswith("_id"):
            known = field.name in SCOPED or field.name.endswith("snapshot_id")
            assert known, f"Say whose {field.full_name} is: add it to OWNED or SCOPED."
        elif field.message_type and field.message_type.full_name.startswith("workcell."):
            yield from id_paths(field.message_type, path)


def fields_for(method, path, ids):
    """A request that is valid as far as it can be, with an id at the path."""

    def fill(kind, path):
        values = PLAIN | {name: value for name, value in ids.items() if name in SCOPED}
        if "sandbox_id" not in path:
            del values["exec_id"]
        if method.name in _ON_A_FILE:
            values["path"] = "file"
        if method.name == "DetectSetup":
            values["artifact_id"] = ids["artifact_id"]
        values |= dict.fromkeys(
            ("snapshot_id", "from_snapshot_id", "to_snapshot_id", "base_snapshot_id"),
            ids["snapshot_id"],
        )
        fields = {name: values[name] for name in kind.fields_by_name if name in values}
        if path:
            inner = kind.fields_by_name[path[0]].message_type
            fields[path[0]] = fill(inner, path[1:]) if inner else ids[path[0]]
        return fields

    return fill(method.input_type, path)


async def attempt(channel, method, fields, metadata):
    """Gives the code's name, and the bytes of the first reply or of the error's message."""
    request = ParseDict(fields, GetMessageClass(method.input_type)())
    name = f"/{method.containing_service.full_name}/{method.name}"
    # On the wire, one request and a stream of replies suit every kind of call.
    stream = channel.unary_stream(name)(request.SerializeToString(), metadata=metadata)
    try:
        return "OK", await stream.read() or b""
    except grpc.aio.AioRpcError as failure:
        error = from_rpc_error(failure)
        return failure.code().name, f"{error.reason}: {error.message}".encode()
    finally:
        stream.cancel()


async def walk_rpcs(channel, service, ids, owner, stranger, unavailable):
    """Gives the calls that were NOT_FOUND. `unavailable` has RPCs that are off, with their code."""
    named, without_ids = [], RPCS_WITHOUT_IDS | unavailable
    for method in service.methods:
        paths = list(id_paths(method.input_type))
        fields = fields_for(method, (), ids)
        assert (await attempt(channel, method, fields, ()))[0] == "UNAUTHENTICATED", method.name
        assert paths or method.name in without_ids, f"Say what a stranger gets from {method.name}."
        for path in paths or [()]:
            if method.name in ("RunTask", "CreateSchedule") and "checkpoint_id" in path:
                continue  # The task is accepted, and fails when it asks for its sandbox.
            fields = fields_for(method, path, ids)
            code, said = await attempt(channel, method, fields, stranger.agent.metadata)
            expected = without_ids.get(method.name, "NOT_FOUND")
            assert code == expected, (method.name, path, said)
            assert PRIVATE.encode() not in said, method.name
            if expected == "NOT_FOUND":
                named.append((method, fields, said))
            elif (
                method.name.startswith("List") and code == "OK" and method.name not in SHARED_LISTS
            ):
                _, own = await attempt(channel, method, fields, owner.agent.metadata)
                assert PRIVATE.encode() in own, f"The owner has nothing for {method.name} to hide."
    return named


async def assert_found_by_owner(channel, named, owner):
    """The refusals were for the tenant's sake, and none of the stranger's calls took effect."""
    last = ("Cancel", "Delete")
    for method, fields, refusal in sorted(named, key=lambda each: each[0].name.startswith(last)):
        _, said = await attempt(channel, method, fields, owner.agent.metadata)
        assert said != refusal, method.name
