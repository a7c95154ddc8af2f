"""A task's branches move to another replica together."""

import pytest

from tests.integration.branches.support import (
    ENDLESS,
    SOLVES,
    Gate,
    branched,
    endings,
    is_waiting,
    of_branch,
    until_seen,
)
from tests.integration.cluster.support import GATED, moved, open_gates
from tests.support.stack import DONE, bash

pytestmark = pytest.mark.slow
SETUP = {"setup": ["echo built >/tmp/built"], "no_setup_cache": True}


async def test_another_replica_attaches_to_each_branchs_command(cluster):
    task = branched(cluster.replicas[0], [ENDLESS], [bash(GATED), *SOLVES], **SETUP)
    await until_seen(task, "tool_output", 2, is_waiting)
    worker, other = await cluster.worker_of(task)
    task = moved(task, other)

    await worker.agent.kill()
    await open_gates(worker)

    assert endings(await task.finish()) == ["BRANCH_STOPPED", True]
    assert of_branch(task, 2, "tool_result")[0].output == "waiting\nran"
    assert len(task.requests) == task.result.steps


async def test_a_branch_whose_checkpoint_is_on_a_dead_machine_is_set_up_again(cluster):
    go = Gate()
    turns = [bash("echo 42 >answer"), go(bash("true")), bash("cat answer /tmp/built"), DONE]
    task = branched(cluster.replicas[0], [Gate()(DONE)], turns, **SETUP)
    await task.until("files_changed")
    worker, other = await cluster.worker_of(task)
    task = moved(task, other)

    await worker.agent.kill()
    await worker.sandbox.kill()
    go.set()

    assert endings(await task.finish()) == ["BRANCH_STOPPED", True]
    assert of_branch(task, 2, "tool_result")[-1].output == "42\nbuilt"
