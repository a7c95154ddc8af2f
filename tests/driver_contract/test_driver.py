"""What every `Driver` must do, seen only through the protocol and the real guest."""

import asyncio
import secrets
from dataclasses import replace
from functools import partial

import pytest

from sandbox_service import messages
from sandbox_service.api.commands import guest_request
from sandbox_service.guest import frames, layout
from sandbox_service.lifecycle import specs
from sandbox_service.settings import MIB, SandboxSettings
from sandbox_service.transport.channel import Channel
from tests.support.services import BUSYBOX_IMAGE, WAIT_SECONDS, eventually
from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as pb


async def start(driver, image=None, **fields):
    sandbox_id = secrets.token_hex(12)
    spec = specs.complete(pb.SandboxSpec(**fields), SandboxSettings())
    image = image or await driver.resolve_image(BUSYBOX_IMAGE)
    channel = await driver.start(sandbox_id, image, spec, partial(Channel, is_new=True))
    await asyncio.wait_for(channel.greeted.wait(), WAIT_SECONDS)
    prepare = messages.Prepare(
        op="prepare",
        env={"PATH": "/bin:/usr/bin"},
        folders=[layout.WORKSPACE, *layout.WRITABLE],
        disk_bytes=spec.limits.disk_bytes,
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
    assert (await run(channel, "ls /sys/class/net"))[0] == b"lo\n"
    assert b"Read-only" in (await run(channel, "touch /file"))[0]
    assert (await run(channel, f"touch file {'/file '.join(layout.WRITABLE)}/file"))[0] == b""
    for command, reason in [
        ("dd if=/dev/zero of=/dev/null bs=200M count=1", "OUT_OF_MEMORY"),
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
