"""Tasks that stand still until a test lets them go on."""

import asyncio
import copy

from tests.support.stack import DONE, Task, call
from workcell._tenant_limits import TENANT_HEADER
from workcell.agent import v1 as pb

# It counts its own runs, and ends only when the test lets it.
GATED = "echo ran >>runs; echo waiting; until [ -e /tmp/go ]; do sleep 0.05; done; cat runs"
ENDLESS = [{"text": "word " * 10_000, "stream_seconds": 1000}]
ASKS = [call("ask"), DONE]
ASK = {"client_tools": [pb.ClientTool(name="ask")]}


class Pause:
    """A model turn that comes only once `go` is set."""

    def __init__(self, turn=DONE):
        self.turn, self.asked, self.go = turn, asyncio.Event(), asyncio.Event()

    async def __call__(self, _):
        self.asked.set()
        await self.go.wait()
        return self.turn


def moved(task, replica):
    """The same task, from here on followed and answered through that replica."""
    other = Task(replica, task.stream, task.goal)
    other.events = task.events
    other.reconnect()
    return other


def as_tenant(replica, tenant):
    caller = copy.copy(replica)
    caller.metadata = (*replica.metadata, (TENANT_HEADER, tenant))
    return caller


def states(task):
    names = (pb.SandboxState.Name(change.state) for change in task.of("sandbox_changed"))
    return [name.removeprefix("SANDBOX_STATE_") for name in names]


async def open_gates(replica):
    for sandbox_id in await replica.sandboxes():
        await replica.exec_in(sandbox_id, "touch /tmp/go")
