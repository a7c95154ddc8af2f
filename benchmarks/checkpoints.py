"""Forks of a large checkpoint, beside empty sandboxes."""

import asyncio
import statistics
import time
from pathlib import Path

from benchmarks.measure import Figure, mib, ms, seconds
from benchmarks.sandbox import START_RUNS, TRUE, Figures, engine, service
from sandbox_service.drivers.docker.overlays import is_overlay
from tests.integration.checkpoints.support import checkpoint, fork, pause, resume
from tests.support.sandboxes import Box, Stub, containers_of, create
from tests.support.services import DEBIAN_IMAGE

FILES, FILE_BYTES, FILES_A_FOLDER, FORKS = 20_000, 15_000, 100, 10
FILL = f"""
import os
for n in range({FILES}):
    os.makedirs(folder := str(n // {FILES_A_FOLDER}), exist_ok=True)
    with open(f"{{folder}}/{{n}}", "wb") as file:
        file.write(os.urandom({FILE_BYTES}))
"""
USE = "cat */* | wc -c >/tmp/size; echo edited >>0/0"


async def filled(stub: Stub) -> Box:
    box = await create(stub)
    await box.output("", argv=["python3", "-c", FILL], timeout={"seconds": 600})
    return box


async def first_result(stub: Stub, **spec: str) -> float:
    before = time.perf_counter()
    async with await create(stub, **spec) as box:
        await box.run(**TRUE)
        return time.perf_counter() - before


async def fork_start() -> Figures:
    async with service() as (_, stub):
        origin = await filled(stub)
        before = time.perf_counter()
        made = await checkpoint(origin)
        making = time.perf_counter() - before
        pausing, resuming = await seconds(pause(origin)), await seconds(resume(origin))
        await origin.delete()
        empty, forked = [], []
        for _ in range(START_RUNS):  # In turn, so that the machine's drift falls on both.
            empty.append(await first_result(stub))
            forked.append(await first_result(stub, checkpoint_id=made.id))
    ours, baseline = statistics.median(forked), statistics.median(empty)
    yield Figure(
        "create and first result, from a checkpoint of 300 MB in 20,000 files, p50",
        f"{ms(ours)}, {ours / baseline:.2f} times an empty start with no pool ({ms(baseline)})",
        "within 1.5 times",
        ours <= 1.5 * baseline,
    )
    yield Figure(
        "making that checkpoint; pausing its sandbox; resuming it",
        f"{making:.1f} s; {ms(pausing)}; {ms(resuming)}",
    )
    async with service(WORKCELL_CHECKPOINT_OVERLAYS=0) as (_, stub):
        made = await checkpoint(await filled(stub))
        copying = await first_result(stub, checkpoint_id=made.id)
    yield Figure("the same start with no overlays, as a copy", f"{copying:.1f} s")


def stored_bytes(data_dir: Path, container_ids: list[str]) -> int:
    """The blocks of a service's volumes and containers, as `du` counts them on the engine's disk.

    An overlay is only a view of other volumes, so it is left out.
    """
    api = engine().api
    volumes = api.volumes({"label": f"workcell.data-dir={data_dir.resolve()}"})["Volumes"]
    paths = [each["Mountpoint"] for each in volumes if not is_overlay(each)]
    for each in container_ids:
        paths.append(api.inspect_container(each)["GraphDriver"]["Data"]["UpperDir"])
        paths.append(f"{engine().info()['DockerRootDir']}/containers/{each}")
    printed = engine().containers.run(
        DEBIAN_IMAGE,
        ["du", "-scx", "--block-size=1", *(f"/counted/{n}" for n in range(len(paths)))],
        user="0",
        network_mode="none",
        volumes=[f"{path}:/counted/{n}:ro" for n, path in enumerate(paths)],
        remove=True,
    )
    return int(printed.split()[-2])


async def fork_disk() -> Figures:
    async with service() as (process, stub):
        async with await filled(stub) as origin:
            made = await checkpoint(origin)
        before = await asyncio.to_thread(stored_bytes, process.data_dir, [])
        for _ in range(FORKS):
            await (await fork(stub, made)).output(USE)
        ids = [container["Id"] for container in containers_of(process)]
        added = await asyncio.to_thread(stored_bytes, process.data_dir, ids) - before
    yield Figure(
        "ten forks of it, each having read every file and edited one",
        f"{mib(added)}, {added / before:.1%} more than the checkpoint's {mib(before)}",
        "under 5%",
        added < 0.05 * before,
    )


BENCHMARKS = [fork_start, fork_disk]
