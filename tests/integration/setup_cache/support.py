"""A project whose setup shows which of its runs a sandbox has."""

import uuid

from tests.support.stack import DONE, bash, workspace
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

INSTALL = "cp requirements ~/installed; od -An -N8 -tx8 /dev/urandom | tr -d ' ' >~/stamp"
FIX = bash("echo fixed >source")
STAMP = bash("cat ~/stamp")
CHECK = "grep -q fixed source && cmp requirements ~/installed"


class Project:
    """Each has files and a setup that no other test has."""

    def __init__(self, stack, setup=INSTALL, **files):
        self.stack, name = stack, uuid.uuid4().hex
        self.setup = f"{setup}\n# {name}"
        self.files = {"requirements": "one\n", "source": "broken\n", name: "\n"} | files

    def start(self, *turns, files=None, stack=None, **fields):
        present = {
            name: text for name, text in (self.files | (files or {})).items() if text != GONE
        }
        defaults = {"workspace": workspace(present), "setup": [self.setup], "max_check_rounds": 1}
        return (stack or self.stack).start([*turns, DONE], **defaults | fields)

    async def run(self, *turns, **fields):
        return await self.start(*turns, **fields).finish()


GONE = object()


def uses(task):
    """Such as `HIT`, or `MISS NO_ENTRY`."""
    names = ((pb.SetupCacheOutcome.Name(use.outcome), use.reason) for use in task.of("setup_cache"))
    return [f"{name.removeprefix('SETUP_CACHE_OUTCOME_')} {why}".strip() for name, why in names]


def output(task):
    return task.assert_succeeded().result.trace[-1].output


async def entries(stack):
    request = sandbox_pb.ListCheckpointsRequest(labels={"workcell.setup-cache": "true"})
    return (await stack.sandbox_stub.ListCheckpoints(request, metadata=stack.metadata)).checkpoints


async def delete_newest_entry(stack):
    request = sandbox_pb.DeleteCheckpointRequest(checkpoint_id=(await entries(stack))[0].id)
    await stack.sandbox_stub.DeleteCheckpoint(request, metadata=stack.metadata)


async def lose_sandbox(task):
    request = sandbox_pb.DeleteSandboxRequest(sandbox_id=task.of("sandbox_changed")[-1].sandbox_id)
    await task.stack.sandbox_stub.DeleteSandbox(request, metadata=task.stack.metadata)
