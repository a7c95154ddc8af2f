"""What every `Driver` must do, seen only through the protocol and the real guest."""

import asyncio
import secrets
from dataclasses import replace
from functools import partial

import pytest

from sandbox_service import messages
from sandbox_service.api.commands import guest_request
from sandbox_service.drivers.base import NoRoomError
from sandbox_service.guest import frames, layout
from sandbox_service.lifecycle import specs
from sandbox_service.settings import MIB, SandboxSettings
from sandbox_service.transport.channel import Channel
from tests.support.platforms import PLATFORM, needs
from tests.support.services import BUSYBOX_IMAGE, WAIT_SECONDS, eventually
from workcell.errors import FailedPreconditionError, InvalidArgumentError
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.contract


async def start(driver, image=None, *, layer="", stopped="", **fields):
    sandbox_id = stopped or secrets.token_hex(12)
    spec = specs.complete(
        pb.SandboxSpec(**fields), SandboxSettings(allow_root=True, allow_writable_root=True)
    )
    image = image or await driver.resolve_image(BUSYBOX_IMAGE)
    launch = driver.resume if stopped else partial(driver.start, layer=layer)
    channel = await launch(sandbox_id, image, spec, partial(Channel, is_new=True))
    await asyncio.wait_for(channel.greeted.wait(), WAIT_SECONDS)
    prepare = messages.Prepare(
        op="prepare",
        env={"PATH": "/bin:/usr/bin"},
        folders=[layout.WORKSPACE, *layout.WRITABLE],
        disk_bytes=spec.limits.disk_bytes,
        memory_bytes=spec.limits.memory_bytes,
        processes=spec.limits.processes,
        host_reserve_bytes=0,
    )
    await channel.open(prepare).finish(dict)
    return sandbox_id, channel


async def connect(driver, sandbox_id):
    await driver.connect(sandbox_id, channel := Channel(is_new=False))
    await asyncio.wait_for(channel.greeted.wait(), WAIT_SECONDS)
    return channel


async def run(channel, command):
    stream = channel.open(guest_request(pb.ExecRequest(command=command), SandboxSettings()))
    output = b""
    while (frame := await stream.read())[0] != frames.END:
        output += frame[1]
    return output, await stream.finish(messages.Exit)


async def test_an_image_resolves_to_its_content_or_is_refused(driver):
    default = await driver.default_image()
    assert driver.is_default_image(default) and not driver.is_default_image(BUSYBOX_IMAGE)
    first, again, other = [await driver.resolve_image(n) for n in (default, default, BUSYBOX_IMAGE)]
    assert first == again and first.id != other.id
    with pytest.raises(InvalidArgumentError) as raised:
        await driver.resolve_image("not a name")
    assert raised.value.reason == "IMAGE_NOT_FOUND"


async def test_the_guest_outlives_its_connection_and_its_service(new_driver):
    first = await new_driver()
    (kept, channel), _ = await start(first), await start(first)
    await run(channel, "head -c 3000000 /dev/urandom >file")
    content, _ = await run(channel, "cat file")
    channel.close()
    await first.close({kept})

    assert await (await new_driver("another instance")).list_running() == []
    second = await new_driver()
    assert await second.list_running() == [kept]
    assert (await run(await connect(second, kept), "cat file"))[0] == content
    assert len(content) == 3_000_000 <= await second.measure_disk(kept)


async def test_a_sandbox_is_confined_to_its_spec(driver):
    _, channel = await start(driver, limits={"memory_bytes": 64 * MIB, "processes": 16})
    assert (await run(channel, "id -u"))[0] == b"1000\n"
    assert PLATFORM.filters_network or not (await run(channel, "tail -n +2 /proc/net/route"))[0]
    assert (await run(channel, "grep -c '^[^ ]* / [^ ]* ro[, ]' /proc/mounts"))[0] == b"1\n"
    assert (await run(channel, f"touch file {'/file '.join(layout.WRITABLE)}/file"))[0] == b""
    for command, reason in [
        ("dd if=/dev/zero of=/dev/null bs=200M", "OUT_OF_MEMORY"),
        ("for n in $(seq 40); do sleep 60 & done; wait", "PROCESS_LIMIT"),
    ]:
        assert (await run(channel, command))[1]["reason"] == reason


async def test_a_spec_that_cannot_be_enforced_starts_nothing(driver):
    able = driver.capabilities
    for capabilities in (replace(able, cpus=0.5), replace(able, enforced={"cpus"})):
        driver.capabilities = capabilities
        with pytest.raises(InvalidArgumentError) as raised:
            await start(driver)
        assert raised.value.reason == "SANDBOX_REFUSED"
    assert await driver.list_running() == []


async def test_removing_a_sandbox_ends_its_connection_and_can_be_repeated(driver):
    sandbox_id, channel = await start(driver)
    assert await driver.is_running(sandbox_id)
    for _ in range(2):
        await driver.remove(sandbox_id)
    assert not await driver.is_running(sandbox_id) and await driver.list_running() == []
    await eventually(channel.closed.is_set)
    assert (await connect(driver, sandbox_id)).closed.is_set()
    assert await driver.measure_disk(sandbox_id) is None


@needs("packages")
async def test_a_saved_image_has_the_sandboxs_folder_and_stays_while_it_is_used(driver):
    key, owner = secrets.token_hex(12), secrets.token_hex(4)
    base = await driver.resolve_image(BUSYBOX_IMAGE)
    builder, channel = await start(driver)
    await run(channel, f"cd {layout.HOME} && mkdir made && echo kept >made/file")
    assert await driver.find_saved_image(key) is None
    await driver.save_image(builder, key, owner, base, f"{layout.HOME}/made")

    user, channel = await start(driver, replace(base, id=await driver.find_saved_image(key)))
    assert (await run(channel, f"cat {layout.HOME}/made/file"))[0] == b"kept\n"
    await driver.remove_saved_image(key)
    assert await driver.list_saved_images(owner) == [key]
    await driver.remove(user)
    await driver.remove_saved_image(key)
    assert await driver.list_saved_images(owner) == [] and not await driver.find_saved_image(key)


@pytest.mark.slow
@pytest.mark.parametrize("root", [False, pytest.param(True, marks=needs("writable_root"))])
async def test_files_outlive_a_stop_and_the_service_until_they_are_removed(new_driver, root):
    first, spec = await new_driver(), {"run_as_root": root, "writable_root": root}
    files = ["file", *(f"{folder}/file" for folder in [*layout.WRITABLE, *["/etc"] * root])]
    sandbox_id, channel = await start(first, **spec)
    await run(channel, f"echo kept | tee {' '.join(files)}; sleep 300 &")
    for _ in range(2):
        await first.stop(sandbox_id)
    await eventually(channel.closed.is_set)
    await first.close({sandbox_id})

    second = await new_driver()
    assert (await second.list_running(), await second.list_stored()) == ([], [sandbox_id])
    assert await second.measure_stopped(sandbox_id) > 0
    _, channel = await start(second, stopped=sandbox_id, **spec)
    assert not await second.was_killed(sandbox_id), "an earlier stop says nothing of this run"
    assert (await run(channel, f"cat {' '.join(files)}"))[0] == b"kept\n" * len(files)
    await run(channel, f"touch {layout.EXPIRED_MARK}")
    await second.stop(sandbox_id)
    assert await second.measure_stopped(sandbox_id) is None
    await second.remove(sandbox_id)
    assert await second.list_stored() == []
    with pytest.raises(FailedPreconditionError) as raised:
        await start(second, stopped=sandbox_id, **spec)
    assert raised.value.reason == "FILES_LOST"


@pytest.mark.slow
async def test_a_layer_is_shared_unchanged_and_stays_while_a_sandbox_lies_on_it(driver):
    if not await driver.can_save_layer(pb.SandboxSpec()):
        pytest.skip("This driver's checkpoints go through the guest.")
    layer, too_large = secrets.token_hex(12), secrets.token_hex(12)
    origin, channel = await start(driver)
    await run(channel, f"echo first >file; head -c {MIB} /dev/urandom >/tmp/big")
    with pytest.raises(NoRoomError):
        await driver.save_layer(origin, too_large, MIB)
    assert MIB < await driver.save_layer(origin, layer, 2 * MIB) < 2 * MIB
    await driver.remove(origin)

    (one, changed), (other, unchanged) = [await start(driver, layer=layer) for _ in range(2)]
    await run(changed, "echo second >>file")
    assert (await run(unchanged, "cat file"))[0] == b"first\n"
    await driver.remove(other)
    await driver.stop(one)
    assert not await driver.remove_layer(layer)
    assert await driver.measure_stopped(one) > MIB
    assert (await run((await start(driver, stopped=one))[1], "cat file"))[0] == b"first\nsecond\n"
    await driver.remove(one)
    assert [await driver.remove_layer(each) for each in (layer, layer, too_large)] == [True] * 3
    with pytest.raises(FailedPreconditionError) as raised:
        await start(driver, layer=layer)
    assert raised.value.reason == "FILES_LOST"


@pytest.mark.slow
async def test_an_image_is_known_by_its_content(driver):
    image = await driver.resolve_image(BUSYBOX_IMAGE)
    assert await driver.has_image(replace(image, name="another-name"))
    assert not await driver.has_image(replace(image, id=f"sha256:{'0' * 64}"))
