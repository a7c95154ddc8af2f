"""`make test-compose-cluster`: the cluster's compose file, built and brought up for real."""

import json
import shutil
from contextlib import asynccontextmanager

import grpc
import pytest

from tests.integration.cluster.support import GATED, states
from tests.integration.packaging.compose import BUILD_SECONDS, FIX, Compose
from tests.support.services import ROOT
from tests.support.stack import DONE, Task, bash
from workcell.agent import v1 as pb
from workcell.agent.v1.agent_pb2_grpc import AgentServiceStub

SCRIPT = {
    "turns": [bash("echo hello >greeting"), DONE],
    "scripts": [FIX, {"match": "Wait at the gate", "turns": [bash(GATED), DONE]}],
}
# From scripts/build-server-images.
SERVERS = {
    "postgres": {"image": "workcell-test/postgres", "pull_policy": "never"},
    "temporal": {"image": "workcell-test/temporal", "pull_policy": "never"},
    "backup": {"build": {"args": {"BASE_IMAGE": "workcell-test/postgres"}}},
}
REPLICAS = ("agent", "agent-2")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(BUILD_SECONDS)]


@pytest.fixture(scope="module")
async def compose(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    stack = Compose(folder, SCRIPT, "docker-compose.cluster.yml", **SERVERS)
    await stack.follow("cluster", 0)
    await stack("build", "agent")  # alone, or without BuildKit each service builds the same layers
    async with stack.up():
        yield stack


class Caller:
    def __init__(self, channel, token):
        self.stub = AgentServiceStub(channel)
        self.options = {"metadata": [("authorization", f"Bearer {token}")]}

    def start(self, goal, check):
        request = pb.RunTaskRequest(goal=goal, checks=[check])
        return Task(self, self.stub.RunTask(request, **self.options))

    def watch(self, task_id):
        return Task(self, self.stub.WatchTask(pb.WatchTaskRequest(task_id=task_id), **self.options))

    async def at_the_gate(self):
        task = self.start("Wait at the gate", 'test "$(cat runs)" = ran')
        await task.until("tool_call")
        await task.until("tool_output", lambda piece: "waiting" in piece.text)
        return task

    async def task_ids(self):
        listed = await self.stub.ListTasks(pb.ListTasksRequest(), **self.options)
        return [task.id for task in listed.tasks]


@asynccontextmanager
async def calling(compose, replica):
    token = await compose("exec", "-T", replica, "printenv", "WORKCELL_TOKEN")
    address = await compose("port", replica, "50051")
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield Caller(channel, token)


def open_gate(compose, task):
    box = compose.engine.containers.get(f"workcell-{task.of('sandbox_changed')[-1].sandbox_id}")
    assert box.exec_run("touch /tmp/go").exit_code == 0


async def worker_of(compose, task):
    """The replica that runs the task, and then the other."""
    describe = f"temporal workflow describe -w {task.id} -o json --address 127.0.0.1:7233".split()
    [running] = json.loads(await compose("exec", "-T", "temporal", *describe))["pendingActivities"]
    host, containers = running["lastWorkerIdentity"].partition("@")[2], compose.containers()
    [worker] = [name for name in REPLICAS if containers[name].id.startswith(host)]
    return sorted(REPLICAS, key=lambda name: name != worker)


def assert_ran_once_in_one_sandbox(task):
    assert task.assert_succeeded().result.verified
    assert task.result.trace[0].output.split() == ["waiting", "ran"]
    assert "LOST" not in states(task)


async def test_the_pages_example_gives_a_verified_patch(compose, tmp_path):
    project = shutil.copytree(ROOT / "examples/demo/project", tmp_path / "project")
    assert "Succeeded, verified" in await compose.follow("cluster", 1, cwd=project)


def test_nothing_had_to_be_restarted_and_only_the_replicas_have_ports(compose):
    containers = compose.containers()
    assert {name: each.attrs["RestartCount"] for name, each in containers.items()} == dict.fromkeys(
        containers, 0
    )
    assert not any(any(containers[name].ports.values()) for name in ("postgres", "temporal"))


async def test_a_task_is_watched_through_the_other_replica_while_its_own_is_killed(compose):
    async with calling(compose, "agent") as first:
        task = await first.at_the_gate()
    worker, other = await worker_of(compose, task)

    async with calling(compose, other) as caller:
        watched = caller.watch(task.id)
        await watched.until("tool_call")
        await compose("kill", worker)
        open_gate(compose, task)
        assert_ran_once_in_one_sandbox(await watched.finish())
    await compose("up", "--wait")


async def test_down_and_up_keeps_finished_tasks_and_goes_on_with_the_others(compose):
    async with calling(compose, "agent") as caller:
        finished = await caller.start("Write a greeting", "grep hello greeting").finish()
        unfinished = await caller.at_the_gate()

    await compose("down")
    assert not compose.containers()
    await compose("up", "--wait")

    async with calling(compose, "agent-2") as caller:
        assert (await caller.watch(finished.id).finish()).result == finished.result
        open_gate(compose, unfinished)
        assert_ran_once_in_one_sandbox(await caller.watch(unfinished.id).finish())


async def test_the_pages_backup_and_restore(compose):
    async with calling(compose, "agent") as caller:
        kept = await caller.start("Write a greeting", "grep hello greeting").finish()
        await compose.follow("backup", 2)
        later = await caller.start("Write a greeting", "grep hello greeting").finish()

    await compose.follow("backup", 3)
    compose.note_instances()

    async with calling(compose, "agent-2") as caller:
        assert (await caller.watch(kept.id).finish()).result == kept.result
        assert later.id not in await caller.task_ids()
        assert (
            await caller.start("Write a greeting", "grep hello greeting").finish()
        ).result.verified
