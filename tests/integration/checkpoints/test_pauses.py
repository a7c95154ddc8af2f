"""A paused sandbox has only its files, and keeps them whatever restarts."""

import asyncio
import time
from datetime import timedelta
from functools import partial

import pytest

from tests.integration.checkpoints.support import (
    DESCRIBE,
    FILL,
    ROOT_ALLOWED,
    checkpoint,
    delete_checkpoint,
    fork,
    is_paused,
    lasting_service,
    leftovers,
    pause,
    peek,
    resume,
    sandbox_ids,
    start_again,
)
from tests.support.engine_relay import EngineRelay
from tests.support.platforms import PLATFORM
from tests.support.sandboxes import (
    MIB,
    Box,
    Stub,
    containers_of,
    create,
    has_stopped,
    private_service,
    refused,
)
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE, eventually
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.slow

BRIEF = timedelta(seconds=2)


def traces_of(service, box):
    return [each for each in leftovers(service) if box.id in str(each)]


@pytest.mark.contract
async def test_it_keeps_its_id_spec_and_files_but_no_container(with_overlays, stub):
    service, _ = with_overlays
    box = await create(stub, "r", env={"A": "b"}, labels={"project": "x"})
    await box.output(FILL)
    files, before = await box.output(DESCRIBE), await peek(box)
    assert before.create_time.seconds == pytest.approx(time.time(), abs=120)
    await box.run("sleep 300", exec_id="server", background=True)

    paused, _ = await asyncio.gather(pause(box), pause(box))
    assert paused.state == pb.SANDBOX_STATE_PAUSED
    assert paused.expire_time.seconds == pytest.approx(time.time() + 7 * 86400, abs=120)
    assert not any(box.id in name for name in PLATFORM.containers(service.data_dir))
    with refused("FAILED_PRECONDITION", "SANDBOX_PAUSED"):
        await box.run("true")
    with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
        await resume(Box(Stub(stub.channel, "stranger"), box.id))
    assert (await create(stub, "r", env={"A": "b"}, labels={"project": "x"})).id == box.id
    assert await sandbox_ids(stub, labels={"project": "x"}, state=paused.state) == {box.id}
    assert await sandbox_ids(stub, state=pb.SANDBOX_STATE_RUNNING) == set()
    assert await sandbox_ids(stub, labels={"project": "y"}) == set()

    for after in await asyncio.gather(resume(box), resume(box)):
        after.expire_time.CopyFrom(before.expire_time)
        assert after == before
    assert await box.output(DESCRIBE) == files and await box.output("echo $A") == "b\n"
    assert await has_stopped(box, "sleep 300")
    await pause(box)
    await box.delete()
    await eventually(lambda: not traces_of(service, box))


@pytest.mark.contract
async def test_nothing_takes_effect_twice_across_a_pause(stub):
    async with await create(stub) as box:
        finished, unfinished = "echo x >>runs; echo said; exit 3", "echo y >>runs; echo; sleep 300"
        edit = pb.EditFileRequest(sandbox_id=box.id, path="runs", operation_id="o")
        edit.edits.add(old_string="x", new_string="xz")
        await box.run(finished, exec_id="a", epoch=4)
        await stub.EditFile(edit)
        await box.exec(unfinished, exec_id="b").read()
        with refused("FAILED_PRECONDITION", "STALE_EPOCH"):
            await pause(box, epoch=3)
        await pause(box)
        for stale in (resume(box, epoch=3), checkpoint(box, epoch=3), box.delete(epoch=3)):
            with refused("FAILED_PRECONDITION", "STALE_EPOCH"):
                await stale
        await resume(box)

        again = await box.run(finished, exec_id="a")
        assert (again.code, again.stdout, again.exit.dropped_bytes) == (3, b"", 5)
        assert (await box.run(unfinished, exec_id="b")).reason == "KILLED"
        await stub.EditFile(edit)
        assert await box.output("cat runs") == "xz\ny\n"
        with refused("FAILED_PRECONDITION", "STALE_EPOCH"):
            await box.run("true", epoch=3)


@pytest.mark.contract
async def test_looking_keeps_nothing_alive_and_expiry_pauses_only_on_request(with_overlays, stub):
    service, _ = with_overlays
    kept = await create(stub, ttl=BRIEF, pause_on_expiry=True)
    await kept.output("echo kept >file")
    plain = await create(stub, ttl=BRIEF)

    async def both_have_expired():
        return await is_paused(kept) and await sandbox_ids(stub) == {kept.id}

    await eventually(both_have_expired)
    await eventually(lambda: not traces_of(service, plain))
    await resume(kept)
    assert await kept.output("cat file") == "kept\n"
    await eventually(partial(is_paused, kept))
    await kept.delete()


async def test_it_gives_up_its_place_but_its_files_still_count(with_overlays):
    stub, write = Stub(with_overlays[1].channel, "cramped"), f"head -c {10 * MIB} /dev/urandom >f"
    async with await create(stub) as first:
        await first.output(write)
        await pause(first)
        async with await create(stub) as second:
            with refused("RESOURCE_EXHAUSTED", "TENANT_SANDBOXES"):
                await resume(first)
            assert (await second.run(f"{write}; sleep 10")).reason == "DISK_LIMIT"
            await pause(second)
            with refused("RESOURCE_EXHAUSTED", "TENANT_PAUSED_SANDBOXES"):
                await create(stub)
            await resume(first)  # over the quota, so that it can make room
            await first.output("rm f")


async def test_its_files_count_also_in_a_folder_that_its_guest_cannot_read(with_overlays):
    stub = Stub(with_overlays[1].channel, "cramped-too")
    write = f"head -c {10 * MIB} /dev/urandom"
    async with await create(stub) as first:
        await first.output(f"mkdir -m 300 closed; {write} >closed/f")
        await pause(first)
        async with await create(stub) as second:
            assert (await second.run(f"{write} >f; sleep 10")).reason == "DISK_LIMIT"


async def test_a_reboot_pauses_what_was_running_and_an_upgrade_harms_nothing(
    tmp_path, engine, build_image
):
    async with lasting_service(tmp_path, **ROOT_ALLOWED) as (service, stub):
        paused, running = await create(stub, image=BUSYBOX_IMAGE), await create(stub, "r")
        rooted = await create(stub, run_as_root=True, writable_root=True)
        await paused.output("echo paused >file")
        await running.output("echo running >file", exec_id="once")
        await rooted.output("echo rooted >/opt/file; ln -s /opt/file file")
        made = await checkpoint(paused)
        child = await fork(stub, made)
        await child.output("echo forked >>file")
        await delete_checkpoint(stub, made)
        await pause(paused)
        expired = await create(stub, ttl=BRIEF)
        dozing = await create(stub, ttl=BRIEF, pause_on_expiry=True)
        await dozing.output("echo dozing >file")
        await service.kill()
        await eventually(lambda: len(containers_of(service)) == 3)
        for container in containers_of(service):
            engine.api.kill(container["Id"])
        newer = build_image(f"FROM {DEBIAN_IMAGE}\nLABEL edition=newer")
        service.environment["WORKCELL_TOOLBOX_IMAGE"] = newer
        await start_again(service, stub)

        files = {"paused": paused, "running": running, "rooted": rooted, "dozing": dozing}
        for content, box in (files | {"paused\nforked": child}).items():
            await eventually(partial(is_paused, box))
            await resume(box)
            assert await box.output("cat file") == f"{content}\n"
        with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
            await peek(expired)
        assert (await create(stub, "r")).id == running.id
        await running.output("rm file")
        await running.output("echo running >file", exec_id="once")
        assert await running.output("ls") == ""
        [toolbox] = engine.volumes.list(
            filters={"label": f"workcell.toolbox={engine.images.get(newer).id}"}
        )
        assert len(engine.api.containers(filters={"volume": toolbox.name})) >= 3

        await asyncio.gather(*(box.delete() for box in [*files.values(), child]))
        await eventually(lambda: not leftovers(service))
        toolbox.remove()


async def test_a_container_that_is_killed_while_the_engine_is_away_keeps_its_files(
    tmp_path_factory, engine
):
    """So does an engine that starts after a crash, to those that it finds running."""
    folder = tmp_path_factory.mktemp("relay")
    await (relay := EngineRelay(folder / "sock", engine)).start()
    async with private_service(folder, DOCKER_HOST=f"unix://{relay.path}") as (_, stub):
        box = await create(stub)
        running = box.exec("echo kept >file; echo; sleep 300")
        await running.read()
        relay.stop()
        with refused("UNAVAILABLE"):
            await running.read()
        engine.api.kill(f"workcell-{box.id}")
        await relay.start()
        await eventually(partial(is_paused, box))
        await resume(box)
        assert await box.output("cat file") == "kept\n"
    relay.stop()


async def test_a_paused_one_expires_and_says_so_if_its_files_were_pruned(tmp_path, engine):
    async with lasting_service(tmp_path, WORKCELL_PAUSED_TTL_SECONDS=1) as (service, stub):
        brief, pruned = await create(stub), await create(stub)
        await stub.GetSandbox(
            pb.GetSandboxRequest(sandbox_id=pruned.id, keep_alive={"seconds": 600})
        )
        await pause(pruned)
        await pause(brief)
        assert await service.stop() == 0
        await start_again(service, stub)
        await eventually(lambda: not traces_of(service, brief))
        assert await sandbox_ids(stub) == {pruned.id}
        for name in PLATFORM.storage(tmp_path):
            engine.api.remove_volume(name)
        with refused("FAILED_PRECONDITION", "FILES_LOST"):
            await resume(pruned)
