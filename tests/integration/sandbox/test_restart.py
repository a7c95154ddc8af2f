"""The service, the engine and the containers may each go away."""

import asyncio
import hashlib
import json
import sys
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import grpc
import pytest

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
from tests.support.services import ROOT, ServiceProcess, clean_environment, eventually
from workcell.sandbox import v1 as pb

SLOW_SCRIPT = "echo x >>runs; echo one; until [ -e go ]; do sleep 0.02; done; echo two; exit 6"


@pytest.fixture
async def service(tmp_path):
    async with ServiceProcess("sandbox_service", tmp_path, WORKCELL_POOL_SIZE=0) as service:
        yield service
    PLATFORM.clear(tmp_path)


@asynccontextmanager
async def calling(service, tenant=None):
    async with service.channel() as channel:
        yield Stub(channel, tenant)


@pytest.mark.contract
async def test_a_killed_service_adopts_its_sandboxes_and_their_commands(service):
    spec = {"env": {"A": "b"}, "ttl": timedelta(hours=1)}
    async with calling(service, "tenant") as stub:
        box = await create(stub, "request", **spec)
        durable, fleeting = box.exec(SLOW_SCRIPT, exec_id="e", epoch=3), box.exec("echo; sleep 300")
        throwaway = stub.Exec(pb.ExecRequest(command="echo; sleep 300"))
        await asyncio.gather(durable.read(), fleeting.read(), throwaway.read())
        write = pb.WriteFileRequest(sandbox_id=box.id, path="f", data=b"1", operation_id="o")
        await stub.WriteFile([write])
        upload = stub.WriteFile()
        for _ in range(8):  # So that the kill may fall in the middle of a frame.
            await upload.write(pb.WriteFileRequest(sandbox_id=box.id, path="cut", data=bytes(MIB)))
        await service.kill()
    await service.start()
    async with calling(service, "tenant") as stub:
        box = await create(stub, "request", **spec)
        assert await box.output("touch go; echo $A; echo 2 >f; ls cut || true") == "b\n"
        ran = await box.run(SLOW_SCRIPT, exec_id="e")
        assert (ran.stdout, ran.code) == (b"one\ntwo\n", 6)
        assert (await stub.WriteFile([write])).created
        assert await box.output("cat runs f") == "x\n2\n"
        assert await has_stopped(box, "sleep 300")
        with refused("FAILED_PRECONDITION", "STALE_EPOCH"):
            await box.run("true", epoch=2)
        with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
            await Box(Stub(stub.channel, "other"), box.id).run("true")
        await eventually(lambda: len(PLATFORM.containers(service.data_dir)) == 1)


@pytest.mark.contract
async def test_a_stopped_service_leaves_its_sandboxes_and_they_expire_alone(service):
    async with calling(service) as stub:
        kept, _ = await create(stub), await create(stub, ttl=timedelta(seconds=2))
        running = kept.exec(SLOW_SCRIPT, exec_id="e")
        await running.read()
        assert await service.stop() == 0
        with refused("UNAVAILABLE"):
            await running.read()
    await eventually(lambda: len(PLATFORM.containers(service.data_dir)) == 1)
    await service.start()
    async with calling(service) as stub:
        box = Box(stub, kept.id)
        await box.run("touch go")
        assert (await box.run(exec_id="e", offset=4)).stdout == b"two\n"


@pytest.mark.contract
async def test_a_removed_container_is_not_found_in_mid_stream(stub):
    box = await create(stub)
    running = box.exec("echo; sleep 300")
    await running.read()
    PLATFORM.remove_container(box.id)
    for call in (running.read, lambda: box.run("true")):
        with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
            await call()


async def test_an_ephemeral_service_clears_up_after_itself_and_the_dead_alone(tmp_path, stub):
    async with await create(stub) as bystander:
        async with private_service(tmp_path / "dead") as (dead, its_stub):
            await create(its_stub)
            await dead.kill()
        async with private_service(tmp_path / "next") as (following, its_stub):
            await create(its_stub)
            following.process.stdin.close()
            assert await following.process.wait() == 0
        assert containers_of(dead) == containers_of(following) == []
        assert await bystander.output("echo ok") == "ok\n"


async def test_an_engine_named_by_a_context_may_be_away_for_a_while(tmp_path_factory, engine):
    folder = tmp_path_factory.mktemp("relay")
    relay = EngineRelay(folder / "sock", engine)
    context = folder / "contexts/meta" / hashlib.sha256(b"relay").hexdigest()
    context.mkdir(parents=True)
    endpoints = {"docker": {"Host": f"unix://{relay.path}", "SkipTLSVerify": False}}
    meta = {"Name": "relay", "Metadata": {}, "Endpoints": endpoints}
    (context / "meta.json").write_text(json.dumps(meta))
    (folder / "config.json").write_text('{"currentContext": "relay"}')
    await relay.start()
    async with private_service(folder, DOCKER_HOST="", DOCKER_CONFIG=folder) as (_, stub):
        box = await create(stub)
        running = box.exec(SLOW_SCRIPT, exec_id="e")
        await running.read()
        relay.stop()
        for call in (running.read, lambda: box.run("true"), lambda: create(stub)):
            with refused("UNAVAILABLE"):
                await call()
        await relay.start()

        async def is_back():
            with suppress(grpc.aio.AioRpcError):
                return await box.run("touch go")

        await eventually(is_back)
        assert (await box.run(exec_id="e")).stdout == b"one\ntwo\n"
    relay.stop()


async def test_what_stops_a_start_is_one_line(service, tmp_path):
    async def start(cure, listen="127.0.0.1:0", **variables):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "sandbox_service", "--listen", listen),
            env=clean_environment(**{"WORKCELL_DATA_DIR": tmp_path / cure} | variables),
            cwd=ROOT,
            stderr=asyncio.subprocess.PIPE,
        )
        [line] = (await process.communicate())[1].decode().splitlines()
        assert process.returncode == 2
        assert line.startswith("error: ") and cure in line

    await asyncio.gather(
        start("DOCKER_HOST", DOCKER_HOST=f"unix://{tmp_path}/none"),
        start("WORKCELL_DATA_DIR", WORKCELL_DATA_DIR=service.data_dir),
        start("--listen", listen=service.address),
        start("WORKCELL_PREVIEW_ADDRESS", WORKCELL_PREVIEW_ADDRESS=service.address),
        start("--plaintext", WORKCELL_PREVIEW_ADDRESS="0.0.0.0:0"),
        start("WORKCELL_RUNTIME", WORKCELL_RUNTIME="none"),
        start("WORKCELL_POOL_SPECS", WORKCELL_POOL_SPECS='[{"colour": 1}]'),
    )
