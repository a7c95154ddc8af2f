"""No RPC or route shows or changes another tenant's things. A new one fails until it is known."""

import re

import pytest
import websockets
from a2a import types as a2a
from a2a.utils.errors import TaskNotFoundError
from starlette.routing import WebSocketRoute

from agent_service.frontends.app import open_app
from agent_service.frontends.http.paths import route_of
from agent_service.settings import HttpSettings
from tests.integration.frontends.test_a2a import connect, message
from tests.integration.frontends.test_mcp import over_http
from tests.integration.tenants.walk import (
    AGENT,
    OWNED,
    PLAIN,
    PRIVATE,
    SANDBOX,
    assert_found_by_owner,
    belongings,
    fields_for,
    walk_rpcs,
)
from tests.support.sandboxes import Box, create
from tests.support.stack import DONE, bash, call, together
from workcell.sandbox import v1 as sandbox_pb

NEEDS_A_CLUSTER = dict.fromkeys(
    ("CreateSchedule", "ListSchedules", "DeleteSchedule"), "FAILED_PRECONDITION"
)
PUBLIC_ROUTES = {"/healthz", "/livez", "/openapi.json", "/.well-known/agent-card.json"}
ROUTES_WITHOUT_IDS = {
    "GET /tasks": 200,
    "GET /memory/{memory}": 200,
    "GET /governance-notes/{proposal_id}": 200,
    "DELETE /cache": 200,
    "POST /artifacts": 200,
    "POST /run-command": 200,
    "POST /console-links": 200,
    "GET /metrics": 403,
    "GET /usage": 200,
    "GET /sandbox-usage": 200,
    "GET /status": 403,
    "GET /models": 200,
    "PATCH /models": 403,
    "GET /sandboxes": 200,
    "POST /sandboxes": 200,
    "GET /checkpoints": 200,
    "POST /fetch": 403,
    "POST /schedules": 400,  # on one machine; the cluster's tests have the rest
    "GET /schedules": 400,
    "DELETE /schedules/{schedule_id}": 400,
}
BODIES = {
    "/run-task": ["goal", "continue_task_id"],
    "/tasks": ["goal", "continue_task_id"],
    "/tasks/{task_id}/steer": ["text"],
    "/tasks/{task_id}/answer": ["call_id", "output"],
    "/run-command": ["command"],
    "/detect-setup": ["artifact_id"],
    "/scoped-tokens": ["sandbox_id"],
    "/fetch": ["url"],
}


@pytest.fixture
async def owner(operator):
    return await operator.tenant()


@pytest.fixture
async def stranger(operator):
    return await operator.tenant()


async def test_every_rpc_and_every_route_keeps_tenants_apart(frontend, owner, stranger):
    task, ids = await belongings(owner)
    agent = frontend.stack.channel

    named = {
        channel: await walk_rpcs(channel, service, ids, owner, stranger, NEEDS_A_CLUSTER)
        for service, channel in ((AGENT, agent), (SANDBOX, owner.sandboxes.channel))
    }
    relayed = await walk_rpcs(agent, SANDBOX, ids, owner, stranger, {})
    assert relayed == named[owner.sandboxes.channel]
    await walk_routes(frontend, ids, stranger)

    described = (await owner.agent.rpc("GetTask", task_id=task.id)).task
    assert (described.last_sequence, len(described.pending_inputs)) == (task.sequence, 1)
    assert await Box(owner.sandboxes, ids["sandbox_id"]).output("cat *") == f"{PRIVATE}\n"
    for channel, calls in named.items():
        await assert_found_by_owner(channel, calls, owner)


async def walk_routes(frontend, ids, stranger):
    async with open_app(None, HttpSettings()) as app:
        routes = list(app.routes)
    for route in routes:
        path = route.path.replace(":path", "")
        if path in PUBLIC_ROUTES:
            continue
        url = path.format(**ids)
        for verb in getattr(route, "methods", None) or ["POST"]:
            anonymous = await frontend.http.request(verb, url, headers={"authorization": ""})
            assert anonymous.status_code == 401, path
        if protocol := PROTOCOLS.get(path.removesuffix("/")):
            await protocol(frontend, ids, stranger)
        elif isinstance(route, WebSocketRoute):
            with pytest.raises(websockets.InvalidStatus, match="404"):
                address = f"ws{frontend.url.removeprefix('http')}{url}"
                await websockets.connect(address, additional_headers=stranger.headers, proxy=None)
        else:
            (verb,) = route.methods
            body = {name: (ids | PLAIN)[name] for name in BODIES.get(path, ()) if verb == "POST"}
            given = {"json": body or None}
            if path.startswith("/sandboxes/"):
                given = sandbox_request(verb, path, ids)
            reply = await frontend.http.request(verb, url, headers=stranger.headers, **given)
            takes_id = OWNED & {*re.findall(r"{(\w+)}", path), *body}
            expected = ROUTES_WITHOUT_IDS.get(f"{verb} {path}", 404 if takes_id else "unknown")
            assert reply.status_code == expected, (verb, path, reply.text)
            assert PRIVATE not in reply.text and "NO_ROUTE" not in reply.text, path


def sandbox_request(verb, path, ids):
    (rpc,) = [rpc for rpc in SANDBOX.methods if route_of(rpc) == (verb, path)]
    has_body = verb == "POST" and not rpc.client_streaming
    return {"json" if has_body else "params": fields_for(rpc, ("sandbox_id",), ids)}


async def walk_mcp(frontend, ids, stranger):
    async with over_http(frontend, stranger.headers) as client:
        for tool in (await client.list_tools()).tools:
            fields = tool.input_schema["properties"].keys()
            takes_no_id = tool.name in ("run_command", "list_models", "set_models")
            takes_no_id |= tool.name in ("create_sandbox", "list_sandboxes")
            assert OWNED & fields or takes_no_id, tool.name
            if OWNED & fields:
                given = {k: v for k, v in (ids | PLAIN | {"path": "file"}).items() if k in fields}
                reply = await client.call_tool(tool.name, given)
                reason = "SANDBOX_NOT_FOUND" if "sandbox_id" in fields else "TASK_NOT_FOUND"
                assert reason in str(reply.structured_content), tool.name
        assert ids["sandbox_id"] not in str(await client.call_tool("list_sandboxes", {}))
        fork = {"options": {"checkpoint_id": ids["checkpoint_id"]}}
        assert "CHECKPOINT_NOT_FOUND" in str(await client.call_tool("create_sandbox", fork))


async def walk_a2a(frontend, ids, stranger):
    task_id = ids["task_id"]
    async with type(frontend.http)(headers=stranger.headers, trust_env=False) as http:
        client = await connect(frontend, http)
        for asking in (
            lambda: client.get_task(a2a.GetTaskRequest(id=task_id)),
            lambda: client.cancel_task(a2a.CancelTaskRequest(id=task_id)),
            lambda: anext(client.subscribe(a2a.SubscribeToTaskRequest(id=task_id))),
            lambda: anext(client.send_message(message("Hello.", task_id=task_id))),
        ):
            with pytest.raises(TaskNotFoundError):
                await asking()
        assert task_id not in str(await client.list_tasks(a2a.ListTasksRequest()))


PROTOCOLS = {"/mcp": walk_mcp, "/a2a": walk_a2a}


async def test_a_task_cannot_read_another_tenants_artifact_or_memory(owner, stranger):
    artifact_id = await owner.agent.upload(PRIVATE.encode())
    await owner.agent.run([call("remember", text=PRIVATE), DONE], memory="space")
    prying = [together(call("read_file", path=artifact_id), call("recall", query="words")), DONE]

    own = await owner.agent.run(prying, memory="space")
    other = await stranger.agent.run(prying, memory="space")

    assert PRIVATE in own.of("tool_result")[-1].output + own.of("tool_result")[0].output
    assert PRIVATE not in other.told


async def test_a_task_cannot_start_from_another_tenants_checkpoint(owner, stranger):
    async with await create(owner.sandboxes) as box:
        saving = sandbox_pb.CreateCheckpointRequest(sandbox_id=box.id)
        spec = {"checkpoint_id": (await owner.sandboxes.CreateCheckpoint(saving)).checkpoint.id}

    (await owner.agent.run([bash("true"), DONE], sandbox=spec)).assert_succeeded()
    other = await stranger.agent.run([bash("true"), DONE], sandbox=spec)
    assert other.result.error.reason == "CHECKPOINT_NOT_FOUND"


async def test_request_ids_are_each_tenants_own(owner, stranger):
    tasks = [await each.agent.run([DONE], request_id="same") for each in (owner, stranger)]
    async with (
        await create(owner.sandboxes, "same") as first,
        await create(stranger.sandboxes, "same") as second,
    ):
        assert first.id != second.id
    assert tasks[0].id != tasks[1].id
