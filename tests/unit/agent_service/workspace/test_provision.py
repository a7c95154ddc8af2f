"""When work in a fresh sandbox starts over in another."""

from types import SimpleNamespace

import pytest

from agent_service.interruptions import TaskFailedError
from agent_service.store.claims import TaskClaim
from agent_service.workspace.provision import MAX_TRIES, Provisioner
from agent_service.workspace.sandbox_connection import SandboxLostError
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError


class FakeSandboxes:
    """Like the service, it answers a repeated request with the same sandbox until that is gone."""

    timeout_seconds = 1

    def __init__(self, *failures):
        self.failures = list(failures)
        """What work raises in each sandbox."""

    async def create(self, claim, request, confirm, **_):
        pass

    def sandbox(self, tenant, ref, epoch, confirm):
        return self

    async def delete(self):
        del self.failures[0]

    async def work(self):
        if self.failures and self.failures[0] is SandboxLostError:
            raise self.failures.pop(0)
        if self.failures:
            raise self.failures[0]
        return "done"


async def work_in(sandboxes):
    journal = SimpleNamespace(claim=TaskClaim("task", "tenant", 1), confirm=None, branch=0)
    provisioner = Provisioner(journal, pb.RunTaskRequest(), sandboxes, None)
    return await provisioner.with_empty("check", None, FakeSandboxes.work)


@pytest.mark.parametrize(
    "failure", [SandboxLostError, FailedPreconditionError("GUEST_OUTDATED", "It is too old.")]
)
async def test_a_lost_sandbox_or_one_of_an_earlier_release_is_replaced(failure):
    assert await work_in(FakeSandboxes(failure)) == "done"


async def test_a_task_fails_if_every_new_sandbox_is_lost():
    with pytest.raises(TaskFailedError, match="in a row"):
        await work_in(FakeSandboxes(*[SandboxLostError] * MAX_TRIES))


async def test_another_refusal_is_passed_on():
    with pytest.raises(FailedPreconditionError, match="No room"):
        await work_in(FakeSandboxes(FailedPreconditionError("DISK_FULL", "No room.")))
