"""Both services and a scripted model, and a caller that speaks plain gRPC to them."""

import asyncio
import os
import subprocess
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import pytest

from tests.support.platforms import PLATFORM
from tests.support.services import AUTH, ServiceProcess
from workcell.agent import v1 as pb
from workcell.agent.v1.agent_pb2_grpc import AgentServiceStub
from workcell.errors import from_rpc_error
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub
from workcell.testing import ScriptedModel

MODEL_KEY = "sk-or-v1-key-for-tests-0123456789abcdef"
DONE = {"text": "Done."}


def call(name, **arguments):
    """A turn with one tool call."""
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


def bash(command, **arguments):
    return call("bash", command=command, **arguments)


def together(*turns):
    return {"tool_calls": [each for turn in turns for each in turn["tool_calls"]]}


def workspace(files):
    return pb.Workspace(
        files={
            name: text.encode() if isinstance(text, str) else text for name, text in files.items()
        }
    )


class Task:
    """The events of one task, as far as they have been read."""

    def __init__(self, stack, stream, goal=""):
        self.stack, self.stream, self.goal, self.events = stack, stream, goal, []

    @property
    def id(self):
        return self.events[0].task_id

    @property
    def sequence(self):
        return max((event.sequence for event in self.events), default=0)

    @property
    def result(self):
        return self.events[-1].finished.result

    @property
    def requests(self):
        """What the model was sent."""
        return self.stack.model.requests_for(self.goal)

    @property
    def told(self):
        """All that the model had read by its last turn."""
        return "\n".join(str(message["content"]) for message in self.requests[-1]["messages"])

    def of(self, kind):
        return [getattr(event, kind) for event in self.events if event.HasField(kind)]

    async def until(self, kind, condition=lambda _: True):
        while (reply := await self.stream.read()) is not grpc.aio.EOF:
            self.events.append(reply.event)
            if reply.event.HasField(kind) and condition(getattr(reply.event, kind)):
                return getattr(reply.event, kind)
        raise AssertionError(f"no {kind} event; the last was {self.events[-1]}")

    async def finish(self):
        await self.until("finished")
        return self

    def reconnect(self):
        self.stream.cancel()
        self.stream = self.stack.watch(self.id, self.sequence).stream

    async def answer(self, needed, **answer):
        await self.stack.rpc("AnswerToolCall", task_id=self.id, call_id=needed.call_id, **answer)

    def assert_succeeded(self):
        assert self.result.status == pb.TASK_STATUS_SUCCEEDED, self.result.error
        return self


class Stack:
    def __init__(self, model, sandbox, agent):
        self.model, self.sandbox, self.agent = model, sandbox, agent
        self.channel, self._sandbox_channel = agent.channel(), sandbox.channel()
        self.stub = AgentServiceStub(self.channel)
        self.sandbox_stub = SandboxServiceStub(self._sandbox_channel)
        self.metadata = AUTH

    def script(self, turns):
        """Gives a goal that the model answers with these turns."""
        goal = f"Goal {uuid.uuid4().hex}."
        self.model.script(goal, turns)
        return goal

    def submit(self, request):
        stream = self.stub.RunTask(request, metadata=self.metadata, wait_for_ready=True)
        return Task(self, stream, request.goal)

    def start(self, turns, **fields):
        return self.submit(pb.RunTaskRequest(goal=self.script(turns), **fields))

    async def run(self, turns, **fields):
        return await self.start(turns, **fields).finish()

    def watch(self, task_id, after=0):
        request = pb.WatchTaskRequest(task_id=task_id, after_sequence=after)
        return Task(self, self.stub.WatchTask(request, metadata=self.metadata, wait_for_ready=True))

    async def rpc(self, method, **fields):
        request = getattr(pb, f"{method}Request")(**fields)
        return await getattr(self.stub, method)(
            request, metadata=self.metadata, wait_for_ready=True
        )

    async def upload(self, data):
        pieces = [data[start : start + 500_000] for start in range(0, len(data), 500_000)]
        while True:
            requests = (pb.UploadArtifactRequest(data=piece) for piece in pieces)
            try:
                reply = await self.stub.UploadArtifact(requests, metadata=self.metadata)
                return reply.artifact_id
            except grpc.aio.AioRpcError as error:
                # grpc.aio puts this in place of a refusal that crosses one of its writes.
                if from_rpc_error(error).reason != "INTERNAL":
                    raise

    async def artifact(self, artifact_id):
        request = pb.ReadArtifactRequest(artifact_id=artifact_id)
        replies = self.stub.ReadArtifact(request, metadata=self.metadata)
        return b"".join([reply.data async for reply in replies])

    async def sandboxes(self):
        request = sandbox_pb.ListSandboxesRequest()
        listed = await self.sandbox_stub.ListSandboxes(request, metadata=AUTH, wait_for_ready=True)
        return {sandbox.id: sandbox for sandbox in listed.sandboxes}

    async def exec_in(self, sandbox_id, command):
        request = sandbox_pb.ExecRequest(sandbox_id=sandbox_id, command=command)
        call = self.sandbox_stub.Exec(request, metadata=AUTH, wait_for_ready=True)
        return b"".join([reply.stdout async for reply in call]).decode()

    async def close(self):
        await self.channel.close()
        await self._sandbox_channel.close()


def agent_process(model, sandbox, data_dir, *arguments, **variables):
    defaults = {
        "WORKCELL_MODEL_BASE_URL": model.base_url,
        "OPENROUTER_API_KEY": MODEL_KEY,
        "WORKCELL_MODEL_DIALECT": "openrouter",
    }
    return ServiceProcess(
        "agent_service", data_dir, "--sandbox", sandbox.address, *arguments, **defaults | variables
    )


@asynccontextmanager
async def another_agent(stack, data_dir, *arguments, **variables):
    """An agent service with settings of its own, on the stack's model and sandbox service."""
    async with agent_process(
        stack.model, stack.sandbox, data_dir, *arguments, **variables
    ) as agent:
        other = Stack(stack.model, stack.sandbox, agent)
        try:
            yield other
        finally:
            await other.close()


@asynccontextmanager
async def running_stack(data_dir, sandbox_variables=None, **variables):
    sandbox = ServiceProcess("sandbox_service", data_dir, **sandbox_variables or {})
    async with ScriptedModel() as model:
        try:
            async with sandbox, agent_process(model, sandbox, data_dir, **variables) as agent:
                stack = Stack(model, sandbox, agent)
                try:
                    yield stack
                finally:
                    await stack.close()
        finally:
            await remove_from_engine(data_dir)


async def docker(*arguments):
    process = await asyncio.create_subprocess_exec("docker", *arguments, stdout=subprocess.PIPE)
    return (await process.communicate())[0].decode()


async def containers_of(data_dir):
    label = f"label=workcell.data-dir={Path(data_dir).resolve()}"  # noqa: ASYNC240
    return (await docker("ps", "--all", "--quiet", "--filter", label)).split()


async def volumes_of(data_dir):
    label = f"label=workcell.data-dir={Path(data_dir).resolve()}"  # noqa: ASYNC240
    return (await docker("volume", "ls", "--quiet", "--filter", label)).split()


async def remove_from_engine(data_dir):
    await asyncio.to_thread(PLATFORM.clear, data_dir)


async def refusal(awaitable):
    """The error that a call ends with."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await awaitable
    return from_rpc_error(caught.value)


async def apply_patch(diff, files, folder):
    """Applies a patch with the host's git to a copy of the files, and gives the files after."""

    def apply():
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
        environment = os.environ | {"GIT_CEILING_DIRECTORIES": str(folder.parent)}
        subprocess.run(["git", "apply"], input=diff, cwd=folder, env=environment, check=True)
        found = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in found}

    folder.mkdir(parents=True, exist_ok=True)
    return await asyncio.to_thread(apply)
