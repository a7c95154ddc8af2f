"""A model and a sandbox service in memory, for the runner's unit tests."""

import asyncio
import itertools
from dataclasses import dataclass, field

from agent_service.model.protocol import AssistantMessage, Reply, ToolCall, Usage
from agent_service.store.leases import SandboxRef
from agent_service.workspace.sandbox_connection import SandboxLostError
from workcell.errors import FailedPreconditionError
from workcell.sandbox import v1 as sandbox_pb

_call_ids = itertools.count()


def says(text):
    return AssistantMessage("fake", text)


def calls(name, **arguments):
    return AssistantMessage("fake", "", (ToolCall(f"id{next(_call_ids)}", name, arguments),))


class FakeModels:
    """Gives its replies in order. An exception is raised, and a function gives the reply."""

    primary, fallback = "fake", ""

    def __init__(self):
        self.replies, self.histories = [], []

    async def stream(self, request):
        self.histories.append(list(request.messages))
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        message = await reply() if callable(reply) else reply
        yield Reply(message, Usage(prompt_tokens=100, completion_tokens=10))

    async def check(self, request):
        pass

    async def input_limit(self, request):
        return 100_000


@dataclass
class FakeSandbox:
    """Knows four commands: `echo TEXT`, `false`, `sleep`, and `crash`, which loses the sandbox."""

    ref: SandboxRef
    commands: dict = field(default_factory=dict)
    """By their ids: like the real one, it starts each only once."""
    sleeping: asyncio.Event = field(default_factory=asyncio.Event)
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    is_lost: bool = False
    is_outdated: bool = False
    was_killed: bool = False

    async def touch(self, keep_alive=None):
        if self.is_lost:
            raise SandboxLostError

    async def snapshot(self, **options):
        await self.touch()
        return sandbox_pb.SnapshotResponse(snapshot_id="unchanged")

    async def exec(self, request, on_output):
        if self.is_outdated:
            raise FailedPreconditionError("GUEST_OUTDATED", "An older release made it.")
        program, _, text = self.commands.setdefault(request.exec_id, request.command).partition(" ")
        self.is_lost |= program == "crash"
        await self.touch()
        if program == "sleep":
            self.sleeping.set()
            await self.wake.wait()
        await on_output(text.encode(), False)
        return sandbox_pb.Exit(code=int(program == "false"), reason=sandbox_pb.EXIT_REASON_EXITED)

    async def kill_commands(self):
        self.was_killed = True


class FakeSandboxes:
    timeout_seconds = 1

    def __init__(self, leases):
        self.leases = leases
        self.all = [FakeSandbox(SandboxRef(f"sandbox{number}", "")) for number in range(3)]
        self.created = {}

    async def create(self, claim, request, confirm, **_):
        ref = self.created.setdefault(request.request_id, self.all[len(self.created)]).ref
        await self.leases.acquire(claim, ref)
        return ref

    def sandbox(self, tenant, ref, epoch, confirm):
        return next(each for each in self.all if each.ref == ref)


class FakeJanitor:
    def wake(self, task_id):
        pass
