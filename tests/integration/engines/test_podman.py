"""What only Podman can get wrong. `scripts/engines/run podman` provides it."""

from contextlib import closing, suppress

import pytest
from grpc.aio import AioRpcError

from sandbox_service.instance import Instance
from sandbox_service.settings import SandboxSettings
from sandbox_service.transport.channel import Channel
from tests.integration.checkpoints.support import ROOT_ALLOWED, is_paused, resume
from tests.integration.engines.support import refusal_to_start
from tests.support.platforms import PLATFORM
from tests.support.sandboxes import MIB, Box, Stub, create
from tests.support.services import ServiceProcess, eventually
from workcell.errors import FailedPreconditionError

pytestmark = [pytest.mark.slow, pytest.mark.podman]


@pytest.fixture
async def service(tmp_path):
    variables = ROOT_ALLOWED | {"WORKCELL_POOL_SIZE": 0}
    async with ServiceProcess("sandbox_service", tmp_path, **variables) as service:
        yield service
    PLATFORM.clear(tmp_path)


@pytest.mark.parametrize("runtime", ["runsc", "crun"], ids=["missing", "installed"])
async def test_a_runtime_that_it_lists_and_would_ignore_is_refused(engine, tmp_path, runtime):
    assert runtime in engine.info()["Runtimes"]
    line = await refusal_to_start(tmp_path, WORKCELL_RUNTIME=runtime)
    assert f"Make {runtime!r} the default in containers.conf" in line


async def test_a_container_from_before_a_change_of_the_default_runtime_is_refused(tmp_path):
    """scripts/engines/serve-podman has made it."""
    settings = SandboxSettings(data_dir=tmp_path, runtime="runc")
    with closing(Instance(settings, ephemeral=True)) as instance:
        driver = PLATFORM.new_driver(instance, settings)
        with pytest.raises(FailedPreconditionError, match="would run on 'crun'"):
            await driver.connect("made-with-crun", Channel(is_new=False))


async def test_temporary_files_are_on_the_disk_and_run_is_read_only(service):
    async with service.channel() as channel:
        box = await create(Stub(channel), limits={"memory_bytes": 64 * MIB})
        for folder in ("/tmp", "/var/tmp"):
            await box.output(f"head -c {100 * MIB} /dev/zero >{folder}/file; rm {folder}/file")
        assert b"Read-only file system" in (await box.run("touch /run/file")).stderr


async def test_a_container_that_is_removed_by_force_leaves_its_sandbox_paused(service, engine):
    async with service.channel() as channel:
        box = await create(Stub(channel))
        await box.output("echo kept | tee file /tmp/file")
        engine.api.remove_container(f"workcell-{box.id}", v=True, force=True)
        await eventually(lambda: is_paused(box))
        await resume(box)
        assert await box.output("cat file /tmp/file") == "kept\nkept\n"


@pytest.mark.parametrize("root", [False, True])
async def test_the_relay_is_out_of_reach(service, root):
    async with service.channel() as channel:
        made = await create(Stub(channel), run_as_root=root)
    await service.kill()
    await service.start()
    async with service.channel() as channel:
        box = Box(Stub(channel), made.id)
        found = await box.output("grep -l 'guest.[r]elay' /proc/[0-9]*/cmdline; true")
        [relay] = [path.removesuffix("/cmdline") for path in found.split()]
        for script in (f"echo >{relay}/fd/1", f"head -c1 {relay}/environ"):
            assert b"Permission denied" in (await box.run(script)).stderr, script
        # Root can kill it. The service then starts another, and the command is not run again.
        script = "echo once >>runs; kill -9 -1; sleep 1; cat runs"

        async def finish():
            with suppress(AioRpcError):
                return await box.output(script, exec_id="clean-up")

        assert await eventually(finish) == "once\n"
