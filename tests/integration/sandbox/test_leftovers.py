"""Nothing stays in the engine for good, and the disk meter leaves no trace in a sandbox."""

import json
import os
import secrets
import time
from contextlib import suppress
from urllib.parse import quote

import pytest
from docker.errors import NotFound

from sandbox_service.drivers.docker import caches
from tests.support.platforms import needs
from tests.support.sandboxes import MIB, containers_of, create, private_service, refused
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE, eventually


@pytest.mark.parametrize("service_dies", [False, True])
async def test_volumes_that_outlive_their_container_are_swept(
    tmp_path, engine, build_image, service_dies
):
    """A helper may have them as their sandbox goes. Here a container of the test stands for it."""
    image = build_image(f"FROM {BUSYBOX_IMAGE}\nVOLUME /data /tmp/")
    label = {"label": f"workcell.data-dir={tmp_path}"}
    async with private_service(tmp_path) as (service, stub):
        box = await create(stub, image=image)
        [container] = containers_of(service)
        names = {mount["Name"] for mount in container["Mounts"] if mount["RW"]}
        assert {volume.name for volume in engine.volumes.list(filters=label)} == names
        assert len(names) == 5
        user = engine.containers.create(image, "true", volumes=[f"{n}:/{n}" for n in names])
        await box.delete()
        if service_dies:
            await service.kill()
        assert len(engine.volumes.list(filters=label)) == 5
        user.remove()

        if service_dies:
            await service.start()
        else:
            await (await create(stub)).delete()
        await eventually(lambda: not engine.volumes.list(filters=label))


async def test_caches_go_once_they_are_long_unused(tmp_path, engine, build_image):
    old, recent, in_use = (f"workcell-toolbox-test{secrets.token_hex(6)}" for _ in range(3))
    volumes = {name: engine.volumes.create(name) for name in (old, recent, in_use)}
    user = engine.containers.create(BUSYBOX_IMAGE, "true", volumes=[f"{in_use}:/in_use"])
    old_image, unknown_image = (
        build_image(f"FROM {BUSYBOX_IMAGE}", f"workcell/derived:test{secrets.token_hex(6)}")
        for _ in range(2)
    )
    (records := tmp_path / caches.FOLDER).mkdir()
    for name, days in {old: 31, in_use: 31, old_image: 31, recent: 29}.items():
        (record := records / quote(name, safe="")).touch()
        os.utime(record, (time.time() - days * 24 * 3600,) * 2)
    try:
        async with private_service(tmp_path) as (service, _):
            await eventually(lambda: service.log().count("cache_removed") == 2)
            await eventually(lambda: (records / in_use).stat().st_mtime > time.time() - 3600)

        assert {volume.name for volume in engine.volumes.list()} & {*volumes} == {recent, in_use}
        assert [bool(engine.images.list(name)) for name in (old_image, unknown_image)] == [0, 1]
    finally:
        user.remove()
        for volume in volumes.values():
            with suppress(NotFound):
                volume.remove()


@pytest.mark.contract
@needs("run_as_root")  # A driver with no root can measure a closed folder only by opening it.
async def test_the_disk_meter_changes_no_mode(stub):
    async with await create(stub, image=DEBIAN_IMAGE, limits={"disk_bytes": 64 * MIB}) as box:
        script = "mkdir -p closed/in; chmod 0 closed; stat -c '%a %z' closed"
        before = await box.output(script)
        assert (await box.run(f"head -c {128 * MIB} /dev/zero >big")).reason == "DISK_LIMIT"

        assert await box.output("stat -c '%a %z' closed") == before


@pytest.mark.parametrize(("depth", "megabytes"), [(50, 4), (2000, 0)])
async def test_nesting_hides_nothing_from_the_disk_meter(stub, depth, megabytes):
    """What is too deep to be walked counts as a full disk."""
    script = f"""
import os, time
for _ in range({depth}):
    os.mkdir("é" * 120)
    os.chdir("é" * 120)
for name in "abcdef":
    open(name, "wb").write(bytes({megabytes} << 20))
time.sleep(5)"""
    async with await create(stub, limits={"disk_bytes": 16 * MIB}) as box:
        assert (await box.run(f"python3 -c '{script}'")).reason == "DISK_LIMIT"
        await box.run("rm -rf /workspace/*")
        assert await box.output("echo room >file; cat file") == "room\n"


@pytest.mark.parametrize("is_installed", [False, True])
async def test_a_credential_helper_that_is_missing_or_broken(tmp_path, engine, is_installed):
    """Without the helper the build goes ahead, here as far as a base that has no apt-get."""
    (tmp_path / "config.json").write_text(json.dumps({"credsStore": "gone"}))
    if is_installed:
        (helper := tmp_path / "docker-credential-gone").write_text("#!/bin/sh\necho locked; exit 1")
        helper.chmod(0o755)
    variables = {
        "DOCKER_CONFIG": tmp_path,
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "WORKCELL_SANDBOX_IMAGE": "",
        "WORKCELL_BASE_IMAGE": BUSYBOX_IMAGE,
    }
    async with private_service(tmp_path, **variables) as (_, stub):
        with refused("FAILED_PRECONDITION", "IMAGE_BUILD_FAILED") as refusal:
            await create(stub)

    assert ("docker-credential-gone" if is_installed else "apt-get") in refusal.message
