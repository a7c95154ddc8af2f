"""Callers' own sandboxes, scoped tokens and schedules, through any replica and front end."""

import json
import uuid
from contextlib import AsyncExitStack, suppress

import pytest

import workcell
from tests.integration.frontends.support import HEADERS, open_frontend
from tests.support import command
from tests.support.folders import write
from tests.support.services import TOKEN, eventually
from tests.support.stack import DONE, bash
from workcell.errors import NotFoundError, UnavailableError

pytestmark = pytest.mark.slow


def client_of(service, token=TOKEN):
    return workcell.SandboxClient(service.address, token=token, reconnect_seconds=0)


@pytest.fixture
async def clients(cluster):
    """One for each replica, and then one for each sidecar."""
    await eventually(lambda: len(cluster.sql("SELECT address FROM sidecars")) == 2)
    services = [getattr(each, name) for name in ("agent", "sandbox") for each in cluster.replicas]
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(client_of(service)) for service in services]


async def test_any_replica_reaches_every_sidecars_sandboxes(cluster, clients):
    one, two, *sidecars = clients
    labels = {"test": uuid.uuid4().hex}
    made = [await sidecar.create(labels=labels) for sidecar in sidecars]

    for number, sandbox in enumerate(made):
        await (await one.connect(sandbox.id)).write_file("note", str(number))
        checkpoint = await (await two.connect(sandbox.id)).checkpoint(labels=labels)
        async with one.sandbox(checkpoint_id=checkpoint.id) as fork:
            assert await (await two.connect(fork.id)).read_file("note") == b"%d" % number

    listed = await one.sandboxes(labels=labels, page_size=1)
    assert [each.id for each in listed] == sorted(each.id for each in made)
    saved = await two.checkpoints(labels=labels, page_size=1)
    assert [each.sandbox_id for each in saved] == [each.id for each in reversed(made)]
    for checkpoint in saved:
        await one.delete_checkpoint(checkpoint.id)
        assert await (await two.connect(checkpoint.sandbox_id)).delete()
        with pytest.raises(NotFoundError):
            await one.connect(checkpoint.sandbox_id)


async def test_tasks_and_commands_start_from_any_sidecars_checkpoint(cluster, clients):
    replica = cluster.replicas[0]
    for sidecar in clients[2:]:
        async with sidecar.sandbox() as sandbox:
            await sandbox.write_file("/tmp/note", "saved", allow_outside_workspace=True)
            spec = {"checkpoint_id": (await sandbox.checkpoint()).id}
        task = await replica.run([bash("cat /tmp/note"), DONE], sandbox=spec)
        async with workcell.Client(replica.agent.address, token=TOKEN) as client:
            pieces = [each async for each in client.run_command("cat /tmp/note", sandbox=spec)]
        await sidecar.delete_checkpoint(spec["checkpoint_id"])

        assert (
            task.assert_succeeded().result.trace[0].output == pieces[0].stdout.decode() == "saved"
        )


async def test_a_repeated_request_finds_its_sandbox_wherever_that_is(clients):
    one, two, *sidecars = clients
    request_id = uuid.uuid4().hex
    for first in (one, *sidecars):
        made = await first.create(request_id=request_id)
        assert (await two.create(request_id=request_id)).id == made.id
        await made.delete()


async def test_a_repeat_makes_no_second_sandbox_while_the_first_is_out_of_reach(cluster, clients):
    request_id = uuid.uuid4().hex
    made = await clients[0].create(request_id=request_id)
    at = 0 if made.id in {each.id for each in await clients[2].sandboxes()} else 1
    sidecar, other = cluster.replicas[at].sandbox, clients[1 - at]
    await sidecar.stop()

    for silence in (0, 600):  # and after it has been left out of lists
        aging = "UPDATE sidecars SET seen_at = seen_at - %s WHERE address = %s RETURNING address"
        assert cluster.sql(aging, silence, sidecar.address)
        with pytest.raises(UnavailableError):
            await other.create(request_id=request_id)
    await sidecar.start()

    async def repeat():
        with suppress(UnavailableError):
            return await other.create(request_id=request_id)

    found = await eventually(repeat)
    assert found.id == made.id
    await found.delete()


async def test_a_sandbox_and_its_token_outlive_a_replica_but_wait_for_a_sidecar(cluster, clients):
    first, second = cluster.replicas
    sandbox = await clients[2].create()
    token = (await first.rpc("CreateScopedToken", sandbox_id=sandbox.id)).token
    await first.agent.kill()

    async with client_of(second.agent, token) as page:
        assert (await (await page.connect(sandbox.id)).run("echo hello")).stdout == b"hello\n"
        await first.sandbox.stop()
        for _ in ("remembered", "looked for"):
            with pytest.raises(UnavailableError):
                await page.connect(sandbox.id)
    async with clients[1].sandbox() as elsewhere:
        assert not (await elsewhere.run("true")).exit.code


async def test_schedules_on_the_command_line_and_over_http(cluster, tmp_path):
    replica = cluster.replicas[0]
    project = write(tmp_path / "project", {"note": "uploaded"})

    async def schedules(*arguments):
        ended = await command.run(
            *(command.WORKCELL, "schedules", *arguments, "--server", replica.agent.address),
            env=replica.agent.environment,
            cwd=project,
        )
        assert ended.code == 0, ended
        return ended.out

    goal = replica.script([bash("cat note"), DONE])
    often = (await schedules("create", goal, "--every", "2s", "--no-setup")).strip()
    async with open_frontend(replica, tmp_path / "agent", **cluster.variables) as frontend:
        http, stranger = frontend.http, HEADERS | {"workcell-tenant": "stranger"}
        body = {"timing": {"cron": "@yearly", "time_zone": "Europe/Oslo"}, "task": {"goal": "Go."}}
        yearly = (await http.post("/schedules", json=body)).json()["schedule"]["id"]
        assert often in (await http.get("/schedules")).text
        assert "@yearly Europe/Oslo" in await schedules("list")
        assert not (await http.get("/schedules", headers=stranger)).json()["schedules"]
        assert (await http.delete(f"/schedules/{yearly}", headers=stranger)).status_code == 404
        assert (await http.delete(f"/schedules/{yearly}")).status_code == 200

    async def last_task():
        return json.loads(await schedules("list", "--json")).get("lastTaskId")

    task = await replica.watch(await eventually(last_task)).finish()
    await schedules("rm", often)
    assert task.result.trace[0].output == "uploaded" and not await schedules("list")
