"""The chart, installed in a real cluster from images that were built from this checkout."""

import asyncio
import json
import uuid

import pytest

from tests.integration.cluster.support import states
from tests.kubernetes.chart.metrics_api import external_metrics
from tests.kubernetes.chart.support import WAIT_SECONDS, until
from tests.support.services import TOKEN
from tests.support.stack import DONE, bash
from workcell import Client, SandboxClient
from workcell.agent import v1 as pb
from workcell.errors import PermissionDeniedError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * WAIT_SECONDS)]
GATED = "echo ran >>runs; echo waiting; until [ -e /tmp/go ]; do sleep 0.5; done; cat runs"
IN_A_REPLICA = ("exec", "deployment/workcell-agent", "-c", "agent", "--")
COUNTED = [bash(f"echo {n} >>runs; sleep 1") for n in range(4)]


class Followed:
    """A task, as the Python client streams it across lost connections."""

    def __init__(self, client, model, turns, **fields):
        self.goal, self.events = f"Goal {uuid.uuid4().hex}.", []
        model.script(self.goal, [*turns, DONE])
        self.is_at_gate = asyncio.Event()
        self.ended = asyncio.create_task(self._follow(client.stream(self.goal, **fields)))

    async def _follow(self, events):
        try:
            async for event in events:
                self.events.append(event)
                if "waiting" in event.tool_output.text:
                    self.is_at_gate.set()
        finally:
            self.is_at_gate.set()
        result = self.events[-1].finished.result
        assert result.status == pb.TASK_STATUS_SUCCEEDED, result.error
        assert states(self) == ["READY"]
        stored = [event.sequence for event in self.events if event.sequence]
        assert stored == list(range(1, len(stored) + 1))
        return result

    def of(self, kind):
        return [getattr(event, kind) for event in self.events if event.HasField(kind)]

    async def let_go(self, release):
        """Its gated command must have run once, and in the sandbox where it began."""
        await release.exec_in(self.of("sandbox_changed")[0].sandbox_id, "touch", "/tmp/go")
        assert (await self.ended).trace[0].output == "waiting\nran"

    async def replica(self, temporal):
        described = await temporal.client.get_workflow_handle(self.events[0].task_id).describe()
        [running] = described.raw_description.pending_activities
        return running.last_worker_identity.partition("@")[2]


def gated(client, model):
    return Followed(client, model, [bash(GATED, timeout_seconds=2 * WAIT_SECONDS)])


async def test_a_task_ends_with_a_verified_patch_and_leaves_no_pod(release, client, model):
    files = {"add.py": b"def add(a, b):\n    return a - b\n"}
    check = "python3 -B -c 'from add import add; assert add(2, 3) == 5'"
    fix = bash("sed -i 's/a - b/a + b/' add.py")

    result = await Followed(client, model, [fix], workspace={"files": files}, checks=[check]).ended

    assert result.verified and b"+    return a + b" in result.patch.diff

    async def have_gone():
        there = ("--namespace", release.sandbox_namespace, "-l=workcell.dev/sandbox")
        return not (await release.get("pods", *there))["items"]

    await until(have_gone)


async def test_from_one_replica_to_three_and_back_nothing_is_lost_or_run_twice(
    release, client, model, temporal
):
    is_over, short_tasks = asyncio.Event(), 0

    async def keep_busy():
        nonlocal short_tasks
        while not is_over.is_set():
            result = await Followed(client, model, [*COUNTED, bash("cat runs")]).ended
            assert result.trace[-1].output.split() == ["0", "1", "2", "3"]
            short_tasks += 1

    async with (
        external_metrics(release),
        SandboxClient(f"{release.ip}:50051", token=TOKEN) as sandboxes,
        sandboxes.sandbox() as own,
        asyncio.TaskGroup() as group,
    ):
        await own.run("echo mine >file")
        group.create_task(keep_busy())
        # Only a third replica has a slot for the seventh.
        tasks = [gated(client, model) for _ in range(7)]
        async with asyncio.timeout(WAIT_SECONDS):
            await asyncio.gather(*(task.is_at_gate.wait() for task in tasks))
        by_replica = {await task.replica(temporal): task for task in tasks}
        assert len(by_replica) == 3

        # Whichever replica stays, one of these two has to move.
        held = dict(sorted(by_replica.items())[:2])
        await asyncio.gather(*(t.let_go(release) for t in tasks if t not in held.values()))
        await release.wait_for("agent", 1)
        [last] = await release.pods("agent")

        async def have_moved():
            now = {await task.replica(temporal) for task in held.values()}
            return now == {last["metadata"]["name"]}

        await until(have_moved)
        await asyncio.gather(*(task.let_go(release) for task in held.values()))
        assert (await own.run("cat file")).stdout == b"mine\n"
        is_over.set()

    assert all(len(model.requests_for(task.goal)) == 2 for task in held.values())
    assert short_tasks
    print(f"{len(tasks)} long and {short_tasks} short tasks")


async def test_a_command_runs_on_while_every_pod_of_the_release_is_replaced(release, client, model):
    task = gated(client, model)
    await task.is_at_gate.wait()

    await release.kubectl("delete", "pods", "--all")
    await release.wait_for("sandbox-service", 2)

    await task.let_go(release)


async def test_the_guides_first_command_works(release):
    first = ("workcell", "exec", "--server", "127.0.0.1:50051", "echo hello")

    assert await release.kubectl(*IN_A_REPLICA, *first) == "hello\n"


async def test_a_sandbox_service_passes_its_liveness_probe(release):
    """The kubelet would take longer to act on a failure than these pods live."""
    pod = await release.get("pod/workcell-sandbox-0")
    [container] = pod["spec"]["containers"]
    probe = container["livenessProbe"]["exec"]["command"]

    await release.kubectl("exec", "workcell-sandbox-0", "-c", container["name"], "--", *probe)


async def test_a_tenants_token_is_made_in_a_pod_and_its_calls_reach_the_logs(release, client):
    token = await release.kubectl(*IN_A_REPLICA, "workcell", "token", "create", "acme")

    async with Client(f"{release.ip}:50051", token=token.strip()) as tenant:
        with pytest.raises(PermissionDeniedError):
            await tenant.status()

    async def is_logged():
        lines = await release.kubectl("logs", "deployment/workcell-agent", "-c", "audit")
        calls = map(json.loads, lines.splitlines())
        return any((call["tenant"], call["method"]) == ("acme", "GetStatus") for call in calls)

    await until(is_logged)


async def test_only_the_sandbox_services_may_run_pods_and_only_among_the_sandboxes(release):
    async def may(account, verb, resource, namespace):
        kind, _, part = resource.partition("/")
        asked = {"verb": verb, "resource": kind, "subresource": part, "namespace": namespace}
        spec = {
            "user": f"system:serviceaccount:{release.namespace}:workcell-{account}",
            "resourceAttributes": asked | {"group": "batch" if kind == "jobs" else ""},
        }
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        answer = await release.kubectl("create", "-f-", "-ojson", given=review | {"spec": spec})
        return json.loads(answer)["status"]["allowed"]

    for resource in ("jobs", "pods/exec"):
        assert await may("sandbox", "create", resource, release.sandbox_namespace)
        assert not await may("sandbox", "create", resource, release.namespace)
        assert not await may("agent", "create", resource, release.sandbox_namespace)
    assert not await may("sandbox", "get", "secrets", release.sandbox_namespace)
    assert await may("sandbox", "list", "nodes", "")
