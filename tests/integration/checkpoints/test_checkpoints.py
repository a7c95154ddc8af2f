"""Whose a checkpoint is, how it is found, what it hands on, and when it ends."""

import asyncio
import fcntl
from datetime import timedelta

import pytest
from docker.errors import APIError
from docker.utils import version_gte

from tests.integration.checkpoints.support import (
    checkpoint,
    checkpoints,
    delete_checkpoint,
    fork,
    leftovers,
    pause,
    peek,
    resume,
)
from tests.support.platforms import PLATFORM
from tests.support.sandboxes import MIB, Box, Stub, collect, create, private_service, refused
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE, eventually
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.slow


async def get(stub, checkpoint_id):
    request = pb.GetCheckpointRequest(checkpoint_id=checkpoint_id)
    return (await stub.GetCheckpoint(request)).checkpoint


async def test_only_its_tenant_can_see_use_or_delete_it(stub):
    async with await create(stub) as box:
        made = await checkpoint(box, request_id="r")
        for stranger in (Stub(stub.channel, "stranger"), Stub(stub.channel)):
            assert made not in await checkpoints(stranger)
            for call in (
                get(stranger, made.id),
                fork(stranger, made),
                delete_checkpoint(stranger, made),
            ):
                with refused("NOT_FOUND", "CHECKPOINT_NOT_FOUND"):
                    await call
            with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
                await checkpoint(Box(stranger, box.id), request_id="r")
    assert await get(stub, made.id) == made
    with refused("NOT_FOUND", "CHECKPOINT_NOT_FOUND"):
        await get(stub, f"../checkpoints/{made.id}")


async def test_a_repeat_gets_the_first_answer_even_if_what_it_names_has_gone(stub):
    async with await create(stub) as box:
        made, again = await asyncio.gather(*(checkpoint(box, request_id="r") for _ in range(2)))
    assert [made] == [again] == [await checkpoint(box, request_id="r")] == await checkpoints(stub)
    with refused("ALREADY_EXISTS", "REQUEST_ID_IN_USE"):
        await checkpoint(box, request_id="r", labels={"other": ""})
    async with await fork(stub, made, "f") as child:
        await delete_checkpoint(stub, made)
        assert (await fork(stub, made, "f")).id == child.id
        with refused("ALREADY_EXISTS", "REQUEST_ID_IN_USE"):
            await fork(stub, made, "f", env={"A": "b"})
        with refused("NOT_FOUND", "CHECKPOINT_NOT_FOUND"):
            await fork(stub, made, "another")


async def test_a_list_is_filtered_by_labels_and_starts_with_the_newest(stub):
    async with await create(stub) as box:
        given = [{"a": "1", "b": ""}, {"a": "2"}, {"a": "1"}]
        first, second, third = [await checkpoint(box, labels=labels) for labels in given]
        for bad in ({"": "x"}, {"a b": "x"}, {"a": "\x1b[2J"}, {"a": "x" * 257}):
            with refused("INVALID_ARGUMENT", "BAD_LABEL"):
                await checkpoint(box, labels=bad)
    assert await checkpoints(stub) == [third, second, first]
    assert await checkpoints(stub, labels={"b": ""}) == [first]
    page = await stub.ListCheckpoints(pb.ListCheckpointsRequest(labels={"a": "1"}, page_size=1))
    await delete_checkpoint(stub, third)
    rest = await checkpoints(stub, labels={"a": "1"}, page_token=page.next_page_token)
    assert (list(page.checkpoints), rest) == ([third], [first])


async def test_a_fork_inherits_its_image_and_limits_but_no_access(with_overlays):
    service, stub = with_overlays
    access = {
        "env": {"PLAIN": "hunter2"},
        "allowed_hosts": ["example.test"],
        "credentials": [{"host": "example.test", "value": "hunter2"}],
    }
    layout = {"image": BUSYBOX_IMAGE, "workdir": "/code", "limits": {"cpus": 0.5, "processes": 99}}
    async with await create(
        stub, labels={"a": "b"}, pause_on_expiry=True, **access, **layout
    ) as box:
        made, image_id = await checkpoint(box), (await peek(box)).image_id
        stored = b"".join(path.read_bytes() for path in service.data_dir.glob("*/*/*.[jr]*"))
    assert made.id.encode() in stored and b"hunter2" not in stored + made.SerializeToString()
    async with await fork(stub, made, limits={"processes": 50}, env={"OWN": "x"}) as child:
        found = await peek(child)
        assert await child.output("echo $PWD $OWN $PLAIN $http_proxy") == "/code x\n"
    spec = found.spec
    assert (spec.image, spec.limits.cpus, spec.limits.processes) == (BUSYBOX_IMAGE, 0.5, 50)
    assert not (spec.allowed_hosts or spec.credentials or spec.labels or spec.pause_on_expiry)
    assert found.image_id == made.image_id == image_id != ""
    for other in ({"image": DEBIAN_IMAGE}, {"workdir": "/a"}, {"run_as_root": True}):
        with refused("INVALID_ARGUMENT", "CHECKPOINT_MISMATCH"):
            await fork(stub, made, **other)
    throwaway = pb.ExecRequest(command="pwd", spec={"checkpoint_id": made.id})
    assert (await collect(stub.Exec(throwaway))).stdout == b"/code\n"


async def test_a_fork_has_the_image_of_its_origin_after_the_name_has_moved(
    with_overlays, build_image
):
    _, stub = with_overlays
    name = build_image(f"FROM {BUSYBOX_IMAGE}\nENV EDITION=first")
    async with await create(stub, image=name) as box:
        made = await checkpoint(box)
    build_image(f"FROM {BUSYBOX_IMAGE}\nENV EDITION=second", name)
    async with await fork(stub, made) as child:
        assert await child.output("echo $EDITION") == "first\n"


async def test_a_tenants_checkpoints_stay_within_its_quota(either):
    service, operator = either
    stub = Stub(operator.channel, "small")
    async with await create(stub) as box:
        await box.output(f"head -c {7 * MIB} /dev/urandom >file")
        both = await asyncio.gather(checkpoint(box), checkpoint(box), return_exceptions=True)
        [error] = [each for each in both if isinstance(each, Exception)]
        with refused("RESOURCE_EXHAUSTED", "TENANT_CHECKPOINT_BYTES"):
            raise error
        await box.output("rm file")
        await checkpoint(box)
        with refused("RESOURCE_EXHAUSTED", "TENANT_CHECKPOINTS"):
            await checkpoint(box)
        await delete_checkpoint(stub, (await checkpoints(stub))[0])
        await checkpoint(box)

    def has_no_draft():
        [folder] = service.data_dir.glob("*/checkpoints")
        return all(path.with_suffix(".json").exists() for path in folder.iterdir())

    await eventually(has_no_draft)


async def test_a_deleted_one_counts_for_as_long_as_a_fork_keeps_it_on_disk(with_overlays):
    stub = Stub(with_overlays[1].channel, "frugal")
    async with await create(stub) as box:
        await box.output(f"head -c {7 * MIB} /dev/urandom >file")
        made = await checkpoint(box)
        async with await fork(stub, made) as child:
            await child.output("rm file")
            await delete_checkpoint(stub, made)
            with refused("RESOURCE_EXHAUSTED", "TENANT_CHECKPOINT_BYTES"):
                await checkpoint(box)
        await checkpoint(box)


async def test_one_that_a_sweep_is_removing_does_not_count(with_overlays):
    service, operator = with_overlays
    stub = Stub(operator.channel, "thrifty")
    async with await create(stub) as box:
        await box.output(f"head -c {7 * MIB} /dev/urandom >file")
        made = await checkpoint(box)
        [path] = service.data_dir.glob(f"*/checkpoints/{made.id}.lock")
        with path.open("rb") as lock:  # As the sweep of a service that shares the folder holds it.
            await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
            await delete_checkpoint(stub, made)
            asyncio.get_running_loop().call_later(2, lock.close)
            await checkpoint(box)


async def test_it_expires_unless_sandboxes_start_from_it(with_overlays, stub):
    service, _ = with_overlays
    async with await create(stub) as box:
        with refused("INVALID_ARGUMENT", "ABOVE_CEILING"):
            await checkpoint(box, ttl=timedelta(days=31))
        kept, brief = await checkpoint(box), await checkpoint(box, ttl=timedelta(seconds=1))
    await (await fork(stub, kept)).delete()
    assert (await get(stub, kept.id)).expire_time.ToNanoseconds() > kept.expire_time.ToNanoseconds()
    await eventually(
        lambda: not any(brief.id in name for name in PLATFORM.storage(service.data_dir))
    )
    assert [each.id for each in await checkpoints(stub)] == [kept.id]


async def test_a_prune_spares_checkpoints_and_paused_sandboxes(with_overlays, stub, engine):
    async with await create(stub) as box:
        await box.output("echo kept >file")
        made = await checkpoint(box)
        async with await fork(stub, made) as child:
            await child.output("echo forked >>file")
            await asyncio.gather(pause(box), pause(child))
            own = {"label": f"workcell.data-dir={with_overlays[0].data_dir.resolve()}"}
            takes_all = version_gte(engine.api.api_version, "1.42")  # Else it takes them anyway.
            engine.api.prune_volumes(own | ({"all": True} if takes_all else {}))
            await asyncio.gather(resume(box), resume(child))
            assert await box.output("cat file") == "kept\n"
            assert await child.output("cat file") == "kept\nforked\n"


async def test_a_volume_that_is_removed_by_name_is_refused_in_use_and_else_reported(stub, engine):
    async with await create(stub) as box:
        await box.output("echo secret >taken-back")
        made = await checkpoint(box)
    async with await fork(stub, made) as child:
        with pytest.raises(APIError, match="in use"):
            engine.api.remove_volume(f"workcell-layer-{made.id}")
        assert await child.output("rm taken-back; find / -name taken-back -type f 2>&-; true") == ""
        await pause(child)
        engine.api.remove_volume(f"workcell-layer-{made.id}")
        with refused("FAILED_PRECONDITION", "FILES_LOST"):
            await resume(child)
    with refused("NOT_FOUND", "CHECKPOINT_NOT_FOUND"):
        await fork(stub, made)
    assert await checkpoints(stub) == []


async def test_ephemeral_services_share_a_folder_of_checkpoints_that_outlives_them(tmp_path):
    shared = {"WORKCELL_CHECKPOINT_DIR": tmp_path / "shared"}
    async with private_service(tmp_path / "second", **shared) as (second, other):
        async with private_service(tmp_path / "first", **shared) as (first, stub):
            await (box := await create(stub)).output("echo kept >file")
            deleted, kept = await checkpoint(box), await checkpoint(box)
            child = await fork(other, deleted)
            await delete_checkpoint(stub, deleted)
        assert await child.output("cat file") == "kept\n"
        assert await (await fork(other, kept)).output("cat file") == "kept\n"
        await delete_checkpoint(other, kept)
    assert leftovers(first) + leftovers(second) == []
    assert [*PLATFORM.storage(tmp_path / "shared"), *(tmp_path / "shared").iterdir()] == []
