"""docs/reference/limits.md states what the code enforces, and each refusal is as it says."""

import re
import struct

import pytest

from agent_service import path_patterns, request_rules, schemas
from agent_service.api import validation
from agent_service.api.tasks import MAX_TOOL_OUTPUT_BYTES
from agent_service.frontends.http.middleware import MAX_VALUES_ON_THE_LOOP
from agent_service.settings import AgentSettings
from agent_service.store.inboxes import MAX_MESSAGES
from sandbox_service.api.code import MAX_CODE_BYTES
from sandbox_service.guest.workspace import archives, edits
from sandbox_service.kernel_server.contexts import MAX_KERNELS
from sandbox_service.kernel_server.server import MAX_UNFINISHED_CELLS
from sandbox_service.lifecycle import specs
from sandbox_service.settings import SandboxSettings
from tests.integration.tenants.support import sql
from tests.support.services import ROOT
from tests.support.stack import DONE, call, refusal, workspace
from tests.support.workspace import tar_of
from workcell._client.folder import MAX_FOLDER_BYTES
from workcell._server.request_size import MAX_VALUES
from workcell._server.serving import MAX_REQUEST_BYTES
from workcell._server.workdir import MAX_WORKDIR_CHARS
from workcell._tenant_limits import TenantLimits
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# By a word of each row.
IN_THE_CODE = {
    "gRPC message": MAX_REQUEST_BYTES,
    "Values in one": MAX_VALUES,
    "JSON values": MAX_VALUES_ON_THE_LOOP,
    "`goal`": validation.MAX_TEXT_BYTES,
    "`request_id`": request_rules.MAX_ID_CHARS,
    "`labels`": validation.MAX_LABELS,
    "`tools`": validation.MAX_LIST,
    "all the patterns": path_patterns.MAX_CHARS,
    "Wildcards": path_patterns.MAX_WILDCARDS,
    "a file's name": validation.MAX_PATH_BYTES,
    "Levels": validation.MAX_PATH_DEPTH,
    "Commands in": validation.MAX_COMMANDS,
    "One such command": validation.MAX_COMMAND_BYTES,
    "`workdir`": MAX_WORKDIR_CHARS,
    "`images`": validation.MAX_IMAGES,
    "one image": validation.MAX_IMAGE_BYTES,
    "`output_schema`": schemas.MAX_SCHEMA_BYTES,
    "An answer": MAX_TOOL_OUTPUT_BYTES,
    "Messages and answers": MAX_MESSAGES,
    "uploaded artifact": AgentSettings().max_upload_bytes,
    "A folder": MAX_FOLDER_BYTES,
    "unpacked archive": specs.complete(
        sandbox_pb.SandboxSpec(), SandboxSettings()
    ).limits.disk_bytes,
    "Members": archives.MAX_MEMBERS,
    "Depth": archives.MAX_DEPTH,
    "`EditFile`": edits.MAX_TEXT_BYTES,
    "A cell's `code`": MAX_CODE_BYTES,
    "[contexts]": MAX_KERNELS,
    "cells that run": MAX_UNFINISHED_CELLS,
    "`branches`": validation.MAX_BRANCHES,
    "`model.escalation`": validation.MAX_MODELS,
}


def table(page):
    """Each row whose second cell is a number: its first cell, that number, and the rest."""
    rows = re.findall(
        r"^\| (.*?) \| ([\d,]+) ?(\wiB)? \| (.*) \|$", (ROOT / "docs" / page).read_text(), re.M
    )
    return [(what, int(n.replace(",", "")) * UNITS[unit], rest) for what, n, unit, rest in rows]


def stated(word):
    (row,) = [row for row in table("reference/limits.md") if word in row[0]]
    return row[1], row[2].strip("`")


def test_the_pages_state_the_codes_limits():
    assert len(table("reference/limits.md")) == len(IN_THE_CODE)
    assert {word: stated(word)[0] for word in IN_THE_CODE} == IN_THE_CODE
    defaults = {what.strip("`"): number for what, number, _ in table("operate/tenants.md")}
    assert defaults == TenantLimits().model_dump()


def many(make):
    return lambda count: [make(f"item-{number:03}") for number in range(count)]


def text(length):
    return "x" * length


REQUESTS = [
    ("`goal`", "goal", text),
    ("`goal`", "context", text),
    ("`goal`", "variables", lambda n: {"a": text(n - 1), "b": "x"}),
    ("`request_id`", "request_id", text),
    ("`request_id`", "labels", lambda n: {"a": text(n)}),
    ("`labels`", "labels", many(lambda name: (name, ""))),
    *(("`tools`", name, many(str)) for name in ("tools", "protected_paths", "secrets")),
    *(("`tools`", name, many(str)) for name in ("editable_paths", "setup_allowed_hosts")),
    ("`tools`", "credentials", many(lambda name: {"host": name})),
    ("`tools`", "sandbox", lambda n: {"allowed_hosts": many(str)(n)}),
    ("`goal`", "secrets", lambda n: [text(n)]),
    ("`goal`", "credentials", lambda n: [{"host": "example.com", "value": text(n)}]),
    ("all the patterns", "editable_paths", lambda n: [text(n)]),
    ("Wildcards", "protected_paths", lambda n: ["*a" * n]),
    ("Wildcards", "tools", lambda n: ["*a" * n]),
    ("a file's name", "workspace", lambda n: {"files": {text(n): b""}}),
    ("a file's name", "template", text),
    ("Levels", "workspace", lambda n: {"files": {"/".join(text(n)): b""}}),
    ("`tools`", "client_tools", many(lambda name: {"name": name})),
    ("`tools`", "permission_rules", many(lambda name: {"tool": name})),
    *(("Commands in", name, many(str)) for name in ("setup", "checks")),
    ("One such command", "checks", lambda n: [text(n)]),
    ("One such command", "client_tools", lambda n: [{"name": "a", "description": text(n)}]),
    ("`images`", "images", many(str.encode)),
    ("one image", "images", lambda n: [bytes(n)]),
    ("`output_schema`", "output_schema", lambda n: {"title": text(n)}),
    ("`output_schema`", "client_tools", lambda n: [{"name": "a", "input_schema": {"x": text(n)}}]),
]


@pytest.mark.parametrize(("word", "field", "make"), REQUESTS)
async def test_a_request_past_a_limit_is_refused(stack, word, field, make):
    limit, reason = stated(word)
    value = dict(make(limit + 1)) if field == "labels" else make(limit + 1)
    error = await refusal(stack.submit(pb.RunTaskRequest(**{"goal": "Go.", field: value})).finish())

    assert error.reason == reason
    assert str(limit) in error.message.replace(",", "")


async def test_a_message_past_its_limit_is_refused(stack):
    files = workspace({"big": bytes(MAX_REQUEST_BYTES)})
    error = await refusal(stack.run([DONE], workspace=files))

    assert error.reason == "RESOURCE_EXHAUSTED" and str(MAX_REQUEST_BYTES) in error.message


async def test_messages_past_a_limit_are_refused_and_the_task_can_still_be_cancelled(frontend):
    stack = frontend.stack
    task = stack.start([call("ask"), DONE], client_tools=[pb.ClientTool(name="ask")])
    needed = await task.until("input_needed")

    def send(length):
        return stack.rpc("SendMessage", task_id=task.id, text=text(length))

    assert (await refusal(send(validation.MAX_TEXT_BYTES + 1))).reason == "TOO_LARGE"
    long = task.answer(needed, output=text(MAX_TOOL_OUTPUT_BYTES))
    assert (await refusal(long)).reason == "TOO_LARGE"
    sql(
        frontend.agent,
        "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT ?) "
        "INSERT INTO inbox SELECT ?, i, 'filler-' || i, x'' FROM n",
        *(MAX_MESSAGES - 1, task.id),
    )
    await send(validation.MAX_TEXT_BYTES)
    assert (await refusal(send(1))).reason == "INBOX_FULL"
    await stack.rpc("CancelTask", task_id=task.id)
    assert (await task.finish()).result.status == pb.TASK_STATUS_CANCELLED


async def test_an_upload_past_its_limit_is_refused_and_not_kept(frontend):
    limit = int(frontend.agent.environment["WORKCELL_MAX_UPLOAD_BYTES"])
    await frontend.stack.upload(bytes(limit))

    assert (await refusal(frontend.stack.upload(bytes(limit + 1)))).reason == "TOO_LARGE"
    assert sql(frontend.agent, "SELECT id FROM artifacts WHERE NOT complete") == []


def zip_listing(members):
    """One empty file, which the index names again and again."""
    file = b"PK\3\4" + bytes(22) + struct.pack("<HH", 1, 0) + b"a"
    index = (b"PK\1\2" + bytes(24) + struct.pack("<H", 1) + bytes(16) + b"a") * members
    return file + index + b"PK\5\6" + bytes(8) + struct.pack("<LLH", len(index), len(file), 0)


@pytest.mark.parametrize(
    ("word", "make"),
    [("Members", zip_listing), ("Depth", lambda depth: tar_of({"/".join("d" * depth): b""}))],
)
async def test_an_archive_past_a_limit_ends_the_task_before_any_model_call(stack, word, make):
    limit, reason = stated(word)
    artifact_id = await stack.upload(make(limit + 1))
    task = await stack.run([DONE], workspace=pb.Workspace(artifact_id=artifact_id))

    assert (task.result.error.reason, task.requests) == (reason, [])
    assert f"{limit:,}" in task.result.error.message
