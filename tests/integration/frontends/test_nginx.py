"""`make test-protocols`: calls that are quiet for longer than a proxy waits."""

import json
import uuid

import grpc
import httpx
import pytest

from tests.integration.frontends.nginx import nginx
from tests.integration.frontends.support import HEADERS, open_frontend
from tests.support.services import AUTH, TOKEN, WAIT_SECONDS
from tests.support.stack import DONE, Task, running_stack
from workcell import Client
from workcell.agent import v1 as pb
from workcell.agent.v1.agent_pb2_grpc import AgentServiceStub
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub

PROXY_SECONDS, QUIET_SECONDS = 3, 7
KEEPALIVE = {"WORKCELL_GRPC_KEEPALIVE_SECONDS": 0.5, "WORKCELL_HTTP_KEEPALIVE_SECONDS": 0.5}
SLOW = [DONE | {"delay_seconds": QUIET_SECONDS}]
COMMAND = f"sleep {QUIET_SECONDS}; echo awake"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def proxied(tmp_path_factory):
    """A front end, and the proxy's addresses for its gRPC, its HTTP and its sandbox service."""
    async with (
        running_stack(tmp_path_factory.mktemp("stack"), KEEPALIVE) as stack,
        open_frontend(stack, tmp_path_factory.mktemp("frontend"), **KEEPALIVE) as frontend,
        nginx(
            tmp_path_factory.mktemp("nginx"),
            f"grpc_pass {frontend.agent.address}; grpc_read_timeout {PROXY_SECONDS};",
            f"proxy_pass {frontend.url}; proxy_http_version 1.1; "
            f"proxy_read_timeout {PROXY_SECONDS};",
            f"grpc_pass {stack.sandbox.address}; grpc_read_timeout {PROXY_SECONDS};",
        ) as addresses,
    ):
        yield frontend, *addresses


async def test_a_plain_stub_keeps_its_task_and_sees_only_events(proxied):
    frontend, address, *_ = proxied
    async with grpc.aio.insecure_channel(address) as channel:
        request = pb.RunTaskRequest(goal=frontend.script(SLOW))
        stream = AgentServiceStub(channel).RunTask(request, metadata=AUTH)
        task = await Task(frontend.stack, stream).finish()

    assert task.assert_succeeded() and all(event.WhichOneof("kind") for event in task.events)


async def test_a_plain_stub_keeps_a_command_that_is_quiet_from_its_start(proxied):
    async with grpc.aio.insecure_channel(proxied[3]) as channel:
        request = sandbox_pb.ExecRequest(command=COMMAND)
        replies = [each async for each in SandboxServiceStub(channel).Exec(request, metadata=AUTH)]

    assert [each.WhichOneof("event") for each in replies] == ["stdout", "exit"]


async def test_the_client_keeps_a_command_that_it_could_not_resume(proxied):
    async with Client(proxied[1], token=TOKEN) as client:
        pieces = [piece async for piece in client.run_command(COMMAND)]

    assert [piece.stdout for piece in pieces] == [b"awake\n", b""]


@pytest.mark.parametrize("path", ["/run-task", "/a2a"])
async def test_a_reply_that_waits_for_its_task_comes_whole(proxied, path):
    frontend, _, address, _ = proxied
    goal = frontend.script(SLOW)
    message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": goal}]}
    rpc = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    headers = HEADERS | {"a2a-version": "1.0"}
    async with httpx.AsyncClient(headers=headers, timeout=WAIT_SECONDS, trust_env=False) as http:
        body = rpc if path == "/a2a" else {"goal": goal}
        reply = await http.post(f"http://{address}{path}", json=body)

    assert reply.status_code == 200 and '"Done."' in json.dumps(reply.json())
