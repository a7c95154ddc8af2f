"""A thin caller of the sandbox service, which speaks only gRPC."""

from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import docker
import grpc
import pytest

from tests.support.services import AUTH, ServiceProcess
from workcell._tenant_limits import TENANT_HEADER
from workcell.errors import from_rpc_error
from workcell.sandbox import v1 as pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub

MIB = 1 << 20
CLEAN_UP = "kill -9 -1; chmod -R u+rwx .; rm -rf -- * .[!.]* /tmp/* ~/*"


class Stub:
    """The generated stub, with the token on every call."""

    def __init__(self, channel, tenant=None):
        self.channel = channel
        self._stub = SandboxServiceStub(channel)
        self._metadata = (*AUTH, (TENANT_HEADER, tenant)) if tenant else AUTH

    def __getattr__(self, name):
        method = getattr(self._stub, name)
        return lambda *request, **options: method(*request, metadata=self._metadata, **options)


@dataclass
class CommandResult:
    stdout: bytes
    stderr: bytes
    exit: pb.Exit

    @property
    def code(self):
        return self.exit.code

    @property
    def reason(self):
        return pb.ExitReason.Name(self.exit.reason).removeprefix("EXIT_REASON_")


async def collect(replies):
    replies = [reply async for reply in replies]
    return CommandResult(
        b"".join(reply.stdout for reply in replies),
        b"".join(reply.stderr for reply in replies),
        replies[-1].exit,
    )


@dataclass
class Box:
    """One sandbox."""

    stub: Stub
    id: str

    def exec(self, command="", **fields):
        return self.stub.Exec(pb.ExecRequest(sandbox_id=self.id, command=command, **fields))

    async def run(self, command="", **fields):
        return await collect(self.exec(command, **fields))

    async def output(self, command, **fields):
        """The text that a command prints, which must succeed."""
        ran = await self.run(command, **fields)
        assert ran.code == 0, ran
        return ran.stdout.decode()

    async def delete(self, **fields):
        await self.stub.DeleteSandbox(pb.DeleteSandboxRequest(sandbox_id=self.id, **fields))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.delete()


async def create(stub, request_id="", **spec):
    request = pb.CreateSandboxRequest(request_id=request_id, spec=pb.SandboxSpec(**spec))
    return Box(stub, (await stub.CreateSandbox(request)).sandbox.id)


@asynccontextmanager
async def private_service(data_dir, **variables):
    """A service with its own settings, and a stub for it. It leaves no container behind."""
    service = ServiceProcess("sandbox_service", data_dir, "--ephemeral", **variables)
    async with service, service.channel() as channel:
        yield service, Stub(channel)


@contextmanager
def refused(code, reason=None):
    """Expects an RPC error, by the name of its code. Afterwards `.message` is its message."""
    caught = SimpleNamespace()
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        yield caught
    error = from_rpc_error(raised.value)
    caught.message = error.message
    # grpc.aio says INTERNAL if a refusal crosses one of its writes. The headers then have the code.
    actual = error.code if raised.value.code() is grpc.StatusCode.INTERNAL else raised.value.code()
    assert (actual.name, error.reason) == (code, reason or error.reason), error.message


async def is_running(box, pattern):
    """Whether a process's command line starts with the pattern."""
    lines = await box.output(r"for p in /proc/[0-9]*; do tr '\0' ' ' <$p/cmdline; echo; done; true")
    return any(line.startswith(pattern) for line in lines.splitlines())


async def has_stopped(box, pattern):
    return not await is_running(box, pattern)


async def is_alone(box):
    """Whether a command finds only itself, and the guest and its relay, which have no parent."""
    script = 'for p in /proc/[0-9]*; do read _ _ _ parent _ <$p/stat; echo "$parent"; done'
    return [parent for parent in (await box.run(script)).stdout.split() if parent != b"0"] == [b"1"]


def containers_of(service):
    """Asks the engine, past the service."""
    label = f"workcell.data-dir={service.data_dir.resolve()}"
    with closing(docker.from_env()) as client:
        return client.api.containers(all=True, filters={"label": label})


def resident_bytes(service, field="VmRSS"):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024
