"""Replicas that have no sidecars, and share sandbox services that belong to none of them."""

import asyncio
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from tests.integration.cluster.support import GATED, open_gates, states
from tests.support.cluster import cluster_variables
from tests.support.sandboxes import refused
from tests.support.services import AUTH, ServiceProcess
from tests.support.stack import DONE, Stack, agent_process, bash, remove_from_engine
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub
from workcell.testing import ScriptedModel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def both_services(tmp_path_factory):
    async with AsyncExitStack() as ending:
        services = []
        for _ in range(2):
            ending.push_async_callback(remove_from_engine, folder := tmp_path_factory.mktemp("s"))
            service = ServiceProcess("sandbox_service", folder, WORKCELL_POOL_SIZE=0)
            services.append(await ending.enter_async_context(service))
        yield services


@pytest.fixture
async def services(both_services):
    for service in both_services:
        if service.process.returncode is not None:
            await service.start()
    return both_services


@pytest.fixture
async def replica_of(postgres, temporal, tmp_path):
    """Starts a replica that lists these services. Its `.sandbox` is the first of them."""
    variables = cluster_variables(postgres.new_database(), temporal)

    @asynccontextmanager
    async def replica(*listed, **more):
        more["WORKCELL_SANDBOX_SERVICES"] = ",".join(each.address for each in listed)
        folder = tmp_path / uuid.uuid4().hex
        async with agent_process(model, listed[0], folder, **variables | more) as agent:
            stack = Stack(model, listed[0], agent)
            try:
                yield stack
            finally:
                await stack.close()

    async with ScriptedModel() as model:
        yield replica


async def under_way(replica, *more_turns):
    task = replica.start([bash(GATED), *more_turns, DONE])
    await task.until("tool_output", lambda piece: "waiting" in piece.text)
    return task


def assert_ran_once(task):
    assert task.assert_succeeded().result.trace[0].output == "waiting\nran"
    assert states(task) == ["READY"]


async def create_sandbox(replica):
    request = sandbox_pb.CreateSandboxRequest(request_id=uuid.uuid4().hex)
    relay = SandboxServiceStub(replica.channel)
    return (await relay.CreateSandbox(request, metadata=AUTH)).sandbox.id


async def test_a_task_waits_out_a_restart_of_its_service(replica_of, services):
    async with replica_of(services[0]) as replica:
        task = await under_way(replica)

        await services[0].kill()
        await asyncio.sleep(9)  # longer than a sidecar may be silent
        await services[0].start()
        await open_gates(replica)

        assert_ran_once(await task.finish())


async def test_a_service_that_is_off_the_list_keeps_its_sandboxes_and_gets_no_more(
    replica_of, services
):
    old, new = services
    async with replica_of(old) as first:
        task = await under_way(first)
        kept = await create_sandbox(first)

        await first.agent.stop()
        async with replica_of(new) as second:
            await open_gates(first)
            assert_ran_once(await second.watch(task.id).finish())

            request = sandbox_pb.ExecRequest(sandbox_id=kept, command="echo here")
            replies = SandboxServiceStub(second.channel).Exec(request, metadata=AUTH)
            assert b"".join([reply.stdout async for reply in replies]) == b"here\n"
            made = {await create_sandbox(second) for _ in range(4)}
            assert made <= (await second.sandboxes()).keys()


async def test_a_task_moves_to_another_service_when_its_own_stays_away(replica_of, services):
    old, new = services
    async with replica_of(old) as first:
        task = await under_way(first, bash("echo again"))
    await old.kill()

    async with replica_of(new, old, WORKCELL_SANDBOX_RESTART_SECONDS=1) as second:
        task = await second.watch(task.id).finish()

    trace = task.assert_succeeded().result.trace
    assert "outcome is unknown" in trace[0].error and trace[1].output == "again"
    assert states(task) == ["READY", "LOST", "READY"]


async def test_tasks_stay_queued_until_a_service_answers(replica_of, services):
    await services[0].stop()
    async with replica_of(services[0]) as replica:
        task = replica.start([bash("true"), DONE])
        await asyncio.sleep(2)
        assert (await replica.rpc("GetStatus")).queue.queued == 1 and not task.requests

        await services[0].start()
        (await task.finish()).assert_succeeded()


async def test_lists_go_on_without_a_service_that_was_removed(replica_of, services):
    old, new = services
    async with replica_of(old) as first:
        left = await create_sandbox(first)

    async with replica_of(new) as second:
        relay, kept = SandboxServiceStub(second.channel), await create_sandbox(second)

        async def listed():
            found = await relay.ListSandboxes(sandbox_pb.ListSandboxesRequest(), metadata=AUTH)
            return {sandbox.id for sandbox in found.sandboxes} & {left, kept}

        assert await listed() == {left, kept}
        await old.stop()

        assert await listed() == {kept}
        await relay.ListCheckpoints(sandbox_pb.ListCheckpointsRequest(), metadata=AUTH)
        # It may only be restarting, so nobody is told that its sandbox has ended.
        with refused("UNAVAILABLE", "SANDBOX_UNAVAILABLE"):
            await relay.GetSandbox(sandbox_pb.GetSandboxRequest(sandbox_id=left), metadata=AUTH)

        await new.stop()
        with refused("UNAVAILABLE", "SANDBOX_UNAVAILABLE"):
            await listed()
