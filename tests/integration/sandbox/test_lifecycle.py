"""Creating, finding, expiring and deleting sandboxes, under the operator's policy."""

import asyncio
import json
import time
from datetime import timedelta

import pytest

from tests.support.platforms import PLATFORM, needs
from tests.support.sandboxes import (
    MIB,
    Box,
    Stub,
    collect,
    containers_of,
    create,
    private_service,
    refused,
)
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE, eventually
from workcell.sandbox import v1 as pb


async def listed(stub):
    return [each.id for each in (await stub.ListSandboxes(pb.ListSandboxesRequest())).sandboxes]


def container_names(service):
    return " ".join(PLATFORM.containers(service.data_dir))


def traces_of(service, box):
    names = PLATFORM.containers(service.data_dir) + PLATFORM.storage(service.data_dir)
    return [name for name in names if box.id in name]


@pytest.mark.contract
async def test_the_defaults_are_filled_in_and_deletion_leaves_nothing(shared_service):
    service, stub = shared_service
    box = await create(stub)
    sandbox = (await stub.GetSandbox(pb.GetSandboxRequest(sandbox_id=box.id))).sandbox
    limits = sandbox.spec.limits
    assert (sandbox.spec.image, sandbox.spec.ttl.seconds) == (DEBIAN_IMAGE, 1800)
    assert (limits.memory_bytes, limits.disk_bytes) == (2048 * MIB, 4096 * MIB)
    assert (limits.cpus, limits.processes) == (1, 1024)
    assert sandbox.expire_time.seconds == pytest.approx(time.time() + 1800, abs=60)
    traces, running = traces_of(service, box), box.exec("echo; sleep 300")
    await running.read()
    await box.delete()
    assert traces and not traces_of(service, box)
    for call in (running.read, box.delete, lambda: box.run("true")):
        with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
            await call()


async def test_ids_belong_to_their_tenant(stub):
    ours, theirs = Stub(stub.channel, "ours"), Stub(stub.channel, "theirs")
    first, repeat, other = await asyncio.gather(*(create(s, "r") for s in (ours, ours, theirs)))
    assert first.id == repeat.id != other.id
    with refused("ALREADY_EXISTS"):
        await create(ours, "r", env={"A": "b"})
    for stranger in (theirs, stub):
        with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
            await Box(stranger, first.id).run("true")
    assert await listed(theirs) == [other.id]
    await asyncio.gather(first.delete(), other.delete())
    async with await create(ours, "r") as later:
        assert later.id != first.id


async def test_lists_come_in_pages(stub):
    tenant = Stub(stub.channel, "pages")
    boxes = await asyncio.gather(*(create(tenant) for _ in range(3)))
    first = await tenant.ListSandboxes(pb.ListSandboxesRequest(page_size=2))
    last = await tenant.ListSandboxes(pb.ListSandboxesRequest(page_token=first.next_page_token))
    assert (len(first.sandboxes), last.next_page_token) == (2, "")
    assert [each.id for each in (*first.sandboxes, *last.sandboxes)] == sorted(b.id for b in boxes)
    await asyncio.gather(*(box.delete() for box in boxes))


@pytest.mark.contract
async def test_only_an_unused_sandbox_expires(shared_service):
    service, stub = shared_service
    ttl = timedelta(seconds=3)

    async def started(use):
        box = await create(stub, ttl=ttl)
        await use(box)
        return box

    def keep(box):
        return stub.GetSandbox(
            pb.GetSandboxRequest(sandbox_id=box.id, keep_alive=timedelta(hours=25))
        )

    async def detach(box):
        call = box.exec("echo; sleep 300", exec_id="detached")
        await call.read()
        call.cancel()

    kept, busy = await asyncio.gather(started(keep), started(detach))
    idle = await started(lambda box: box.run("sleep 300", exec_id="server", background=True))
    await eventually(lambda: not traces_of(service, idle))
    with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
        await idle.run("true")
    await asyncio.gather(kept.delete(), busy.delete())


@pytest.mark.parametrize(
    "spec",
    [
        {"limits": {"memory_bytes": 1 << 50}},
        {"limits": {"memory_bytes": 1000}},
        {"limits": {"cpus": float("nan")}},
        {"limits": {"cpus": -1}},
        {"ttl": timedelta(days=30)},
        {"env": {"": "x"}},
        {"image": "../containers/x"},
    ],
    ids=str,
)
async def test_a_bad_spec_is_refused(stub, spec):
    with refused("INVALID_ARGUMENT"):
        await create(stub, **spec)


async def test_an_unknown_image_is_one_line_with_a_cure(stub):
    async def has_nothing(reader, writer):
        await reader.read(4096)
        writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(has_nothing, "127.0.0.1") as registry:
        name = f"127.0.0.1:{registry.sockets[0].getsockname()[1]}/missing"
        with refused("INVALID_ARGUMENT", "IMAGE_NOT_FOUND") as error:
            await create(stub, image=name)
    assert name in error.message and "Check the name" in error.message
    assert "\n" not in error.message


async def test_a_tenant_gets_only_the_default_image(stub):
    with refused("PERMISSION_DENIED", "IMAGE_NOT_ALLOWED") as error:
        await create(Stub(stub.channel, "tenant"), image=BUSYBOX_IMAGE)
    assert "WORKCELL_TENANT_IMAGES" in error.message


@pytest.fixture(scope="module")
async def tuned(tmp_path_factory):
    async with private_service(
        tmp_path_factory.mktemp("tuned"),
        WORKCELL_POOL_SIZE=1,
        WORKCELL_POOL_SPECS=json.dumps([{"image": BUSYBOX_IMAGE}]),
        WORKCELL_MAX_SANDBOXES=2,
        WORKCELL_SANDBOX_WAIT_SECONDS=1,
        WORKCELL_MAX_MEMORY_BYTES=128 * MIB,
        WORKCELL_TENANT_IMAGES="workcell-test/busy*",
        WORKCELL_ALLOW_ROOT=1,
        WORKCELL_ALLOW_WRITABLE_ROOT=1,
        WORKCELL_LOG_LEVEL="debug",
    ) as (service, stub):
        await eventually(lambda: service.log().count("pool_full") == 2)
        yield service, stub


@pytest.mark.contract
async def test_a_pooled_sandbox_serves_once_and_takes_the_callers_spec(tuned):
    service, stub = tuned
    tenant, warm = Stub(stub.channel, "tenant"), container_names(service)
    async with await create(tenant, image=BUSYBOX_IMAGE, env={"A": "mine"}) as box:
        assert box.id in warm
        assert await box.output("touch mark; echo $A") == "mine\n"
    await eventually(lambda: service.log().count("pool_full") == 3)
    warm = container_names(service)
    async with await create(tenant, image=BUSYBOX_IMAGE) as box:
        assert box.id in warm
        assert await box.output("ls; echo $A") == "\n"


async def test_a_ceiling_lowers_the_default_and_refuses_more(tuned):
    stub = tuned[1]
    async with await create(stub) as box:
        assert (await box.run("dd if=/dev/zero of=/dev/null bs=200M")).reason == "OUT_OF_MEMORY"
    with refused("INVALID_ARGUMENT", "ABOVE_CEILING") as error:
        await create(stub, limits={"memory_bytes": 129 * MIB})
    assert "WORKCELL_MAX_MEMORY_BYTES" in error.message


@pytest.mark.contract
@needs("run_as_root", "writable_root")
async def test_root_has_six_capabilities_and_a_writable_root_counts_as_disk(tuned):
    spec = {"run_as_root": True, "writable_root": True, "limits": {"disk_bytes": 8 * MIB}}
    async with await create(tuned[1], **spec) as box:
        said = await box.output("touch /etc/x x; id -u; grep CapEff /proc/self/status")
        assert said.split() == ["0", "CapEff:", "00000000000000eb"]
        assert (await box.output("getent hosts sandbox")).startswith("127.0.0.1 ")
        fill = "for n in 1 2 3; do head -c 4000000 /dev/zero >/opt/$n; done; sleep 60"
        assert (await box.run(fill)).reason == "DISK_LIMIT"


@pytest.mark.contract
@needs("run_as_root", "writable_root")
async def test_a_closed_folder_under_a_writable_root_counts_too(tuned):
    spec = {"run_as_root": True, "writable_root": True, "limits": {"disk_bytes": 8 * MIB}}
    fill = "for n in 1 2 3; do head -c 4000000 /dev/zero >/closed/$n; done"
    async with await create(tuned[1], **spec) as box:
        ran = await box.run(f"mkdir -m 300 /closed; {fill}; sleep 60")
        assert ran.reason == "DISK_LIMIT"


async def test_the_cap_waits_and_then_refuses(tuned):
    service, stub = tuned
    first, second = await asyncio.gather(create(stub), create(stub))
    with refused("RESOURCE_EXHAUSTED", "TOO_MANY_SANDBOXES"):
        await collect(stub.Exec(pb.ExecRequest(command="true")))
    await asyncio.gather(first.delete(), second.delete())
    assert (await collect(stub.Exec(pb.ExecRequest(command="true")))).code == 0
    assert '"limit": "TOO_MANY_SANDBOXES"' in service.log()


async def test_a_pool_does_not_serve_an_image_that_was_rebuilt(tmp_path, build_image):
    name = build_image(f"FROM {BUSYBOX_IMAGE}\nENV VERSION=1")
    variables = {"WORKCELL_SANDBOX_IMAGE": name, "WORKCELL_LOG_LEVEL": "debug"}
    async with private_service(tmp_path, WORKCELL_POOL_SIZE=1, **variables) as (service, stub):
        await eventually(lambda: "pool_full" in service.log())
        build_image(f"FROM {BUSYBOX_IMAGE}\nENV VERSION=2", name)
        assert await (await create(stub)).output("echo $VERSION") == "2\n"
    assert not containers_of(service)


async def test_no_sandbox_starts_when_the_host_is_down_to_its_reserve(tmp_path):
    async with private_service(tmp_path, WORKCELL_HOST_RESERVE_BYTES=1 << 60) as (service, stub):
        with refused("RESOURCE_EXHAUSTED", "HOST_DISK_LOW"):
            await create(stub)
        await eventually(lambda: not containers_of(service))


async def test_two_first_starts_share_one_toolbox_and_survive_its_pruning(
    tmp_path, engine, build_image
):
    toolbox = build_image(f"FROM {DEBIAN_IMAGE}")
    of_toolbox = {"label": f"workcell.toolbox={engine.images.get(toolbox).id}"}

    async def use(name):
        async with private_service(tmp_path / name, WORKCELL_TOOLBOX_IMAGE=toolbox) as (_, stub):
            return await (await create(stub, image=BUSYBOX_IMAGE)).output("echo ok")

    assert await asyncio.gather(use("one"), use("two")) == ["ok\n"] * 2
    [volume] = engine.volumes.list(filters=of_toolbox)
    async with private_service(tmp_path, WORKCELL_TOOLBOX_IMAGE=toolbox) as (_, stub):
        await (await create(stub)).delete()
        volume.remove()
        assert await (await create(stub)).output("echo ok") == "ok\n"
    volume.remove()


async def test_a_toolbox_image_without_the_tools_is_named(tmp_path, engine):
    async with private_service(tmp_path, WORKCELL_TOOLBOX_IMAGE=BUSYBOX_IMAGE) as (_, stub):
        with refused("FAILED_PRECONDITION", "TOOLBOX_UNUSABLE") as error:
            await create(stub)
    assert "WORKCELL_TOOLBOX_IMAGE" in error.message
    of_toolbox = {"label": f"workcell.toolbox={engine.images.get(BUSYBOX_IMAGE).id}"}
    for volume in engine.volumes.list(filters=of_toolbox):
        volume.remove()


async def test_variables_that_look_secret_are_masked_wherever_a_spec_is_shown(stub):
    secret = dict.fromkeys(["API_KEY", "npm_config__auth", "PGPASSWORD", "GH_PAT"], "hunter2")
    secret |= {"DSN": "host=db password=hunter2", "A": "ghp_" + "a" * 36}
    plain = {"PATH": "/bin:/usr/bin", "GIT_AUTHOR_NAME": "Ann", "EMPTY_TOKEN": ""}
    env = secret | plain | {"INDEX": "https://me:hunter2@example.com/simple"}
    shown = dict.fromkeys(secret, "[secret]") | plain
    shown["INDEX"] = "https://[secret]@example.com/simple"
    async with await create(stub, env=env) as box:
        listed = (await stub.ListSandboxes(pb.ListSandboxesRequest())).sandboxes
        got = (await stub.GetSandbox(pb.GetSandboxRequest(sandbox_id=box.id))).sandbox
        assert [dict(each.spec.env) for each in [*listed, got] if each.id == box.id] == [shown] * 2
        assert await box.output("echo $API_KEY") == "hunter2\n"
