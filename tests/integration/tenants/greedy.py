"""Requests that cost little to send and would cost a service much, for tests and benchmarks."""

import json
from dataclasses import dataclass

import grpc

from workcell.agent import v1 as pb
from workcell.errors import from_rpc_error
from workcell.sandbox import v1 as sandbox_pb

RUN_TASK = "/workcell.agent.v1.AgentService/RunTask"
EXEC = "/workcell.sandbox.v1.SandboxService/Exec"


@dataclass(frozen=True)
class Attempt:
    name: str
    path: str
    body: bytes
    reason: str

    @property
    def is_for_sandbox(self):
        return self.path.startswith("/workcell.sandbox.")

    async def send(self, frontend, headers):
        """The reason of its refusal, or "" if there was none."""
        if not self.path.startswith("/workcell."):
            reply = await frontend.http.post(self.path, content=self.body, headers=headers)
            return "" if reply.is_success else reply.json()["error"]["reason"]
        channel = frontend.stack._sandbox_channel if self.is_for_sandbox else frontend.stack.channel
        try:
            async for _ in channel.unary_stream(self.path)(self.body, metadata=(*headers.items(),)):
                pass
        except grpc.aio.AioRpcError as error:
            return from_rpc_error(error).reason
        return ""


def task(**fields):
    return pb.RunTaskRequest(goal="Go.", **fields).SerializeToString()


def repeated(message, size):
    """Messages that are joined on the wire are merged, so their lists add up."""
    return message.SerializeToString() * (size // message.ByteSize())


_NESTED = {"workspace": {"files": {"a/" * 60_000 + "a": b""}}}
_EMPTY_TOOLS_JSON = b'{"goal": "Go.", "client_tools": [' + b"{}," * 1_333_333 + b"{}]}"
EMPTY_TOOLS = Attempt(
    "30 MB of empty client_tools over gRPC",
    RUN_TASK,
    task() + repeated(pb.RunTaskRequest(client_tools=[{}]), 30_000_000),
    "TOO_LARGE",
)
REFUSED = [
    Attempt("a file name of 60,000 folders", RUN_TASK, task(**_NESTED), "TOO_LARGE"),
    EMPTY_TOOLS,
    Attempt("4 MB of empty client_tools over HTTP", "/tasks", _EMPTY_TOOLS_JSON, "TOO_LARGE"),
    Attempt("4 MB of empty values over MCP", "/mcp", _EMPTY_TOOLS_JSON, "TOO_LARGE"),
    Attempt("4 MB of empty values over A2A", "/a2a", _EMPTY_TOOLS_JSON, "TOO_LARGE"),
    Attempt(
        "a schema of 2 million values",
        RUN_TASK,
        task() + repeated(pb.RunTaskRequest(output_schema={"enum": [None] * 1000}), 8_000_000),
        "TOO_LARGE",
    ),
    Attempt(
        "a schema of 90,000 values over HTTP",
        "/tasks",
        json.dumps({"goal": "Go.", "output_schema": {"enum": [""] * 90_000}}).encode(),
        "INVALID_SCHEMA",
    ),
    Attempt(
        "30 MB of empty argv to the sandbox service",
        EXEC,
        repeated(sandbox_pb.ExecRequest(argv=[""]), 30_000_000),
        "TOO_LARGE",
    ),
]
