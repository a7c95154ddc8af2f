"""The sandbox service, through gRPC from another process."""

import asyncio
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import docker

from benchmarks import peers
from benchmarks.measure import Figure, median_seconds, mib, ms, seconds
from tests.integration.code import support as cells
from tests.support.sandboxes import (
    CLEAN_UP,
    MIB,
    Box,
    Stub,
    collect,
    containers_of,
    create,
    private_service,
    resident_bytes,
)
from tests.support.services import ServiceProcess, eventually
from workcell._common.channels import CHUNK_BYTES
from workcell.sandbox import v1 as pb

Figures = AsyncIterator[Figure]
WARM_RUNS, START_RUNS = 1000, 15
CELL_ROUNDS, CELL_RUNS = 5, 200
IDLE_SECONDS, SUSTAINED_SECONDS, CONCURRENCY = 20, 60, 4
TRUE = {"argv": ["true"]}

engine = cache(docker.from_env)


@asynccontextmanager
async def service(**variables: Any) -> AsyncIterator[tuple[ServiceProcess, Stub]]:
    """With its toolbox and derived image made, which happens once in an installation's life."""
    with tempfile.TemporaryDirectory() as folder:
        async with private_service(folder, **variables) as (process, stub):
            await (await create(stub)).delete()
            yield process, stub


async def code() -> Figures:
    """Both kernels are in one sandbox of the default image, and take turns."""

    async def add() -> None:
        if (await cells.run(box, "1+1", run_id=uuid.uuid4().hex)).value != "2":
            raise RuntimeError("The cell gave another value.")

    script = Path(__file__).with_name("direct_kernel.py").read_text()
    ours, direct = [], []
    async with service(WORKCELL_SANDBOX_IMAGE="") as (_, stub):
        box = await create(stub)
        first = await seconds(add())
        for _ in range(CELL_ROUNDS):
            ours += [await seconds(add()) for _ in range(CELL_RUNS)]
            ran = await box.output(
                "", argv=["/opt/jupyter/bin/python", "-c", script, str(CELL_RUNS)]
            )
            direct += map(float, ran.split())
    added = statistics.median(ours) - statistics.median(direct)
    yield Figure(
        "a warm `RunCode` of `1+1`, p50",
        f"{ms(statistics.median(ours))}, which is {ms(added)} more than the same kernel directly",
        "within 5 ms",
        added <= 0.005,
    )
    yield Figure("a sandbox's first `RunCode`, which starts the kernel", ms(first))


async def start() -> Figures:
    async def first_result(stub: Stub) -> float:
        before = time.perf_counter()
        async with await create(stub) as box:
            await box.run(**TRUE)
            return time.perf_counter() - before

    pooled, cold, plain = [], [], []
    async with service(WORKCELL_POOL_SIZE=2) as (_, with_pool), service() as (_, without):
        for _ in range(START_RUNS):  # In turn, so that the machine's drift falls on all three.
            cold.append(await first_result(without))
            plain.append(peers.docker_start_and_exec(engine()))
            pooled.append(await first_result(with_pool))
            await asyncio.sleep(1)  # The pool refills.
    theirs = statistics.median(plain)
    for name, times, goal in (("from the pool", pooled, 15), ("with no pool", cold, 1)):
        ours = statistics.median(times)
        yield Figure(
            f"create and first result, {name}",
            f"{ms(ours)}, {theirs / ours:.2f} times the speed of Docker's",
            f"{goal} times" if goal > 1 else "no slower",
            theirs / ours >= goal,
        )
    yield Figure("Docker's: a container start plus `docker exec`", ms(theirs))


async def files() -> Figures:
    size, chunk = 100 * MIB, os.urandom(CHUNK_BYTES)
    async with service() as (process, stub):
        file = {"sandbox_id": (await create(stub)).id, "path": "file"}
        piece = pb.WriteFileRequest(**file, data=chunk)

        async def write() -> None:
            await stub.WriteFile([piece] * (size // len(chunk)))

        async def read() -> None:
            lengths = [len(reply.data) async for reply in stub.ReadFile(pb.ReadFileRequest(**file))]
            if sum(lengths) != size:
                raise RuntimeError("The file came back with another size.")

        before = resident_bytes(process)
        for name, move in (("in", write), ("out", read)):
            speed = size / await median_seconds(move, 3) / 1e6
            yield Figure(f"a 100 MiB file {name}", f"{speed:.0f} MB/s", "80 MB/s", speed >= 80)
        growth = resident_bytes(process, "VmHWM") - before
        target = "under a quarter of the file"
        yield Figure("the service's peak growth meanwhile", mib(growth), target, growth < size / 4)


async def output() -> Figures:
    async with service() as (process, stub):
        box, before = await create(stub), resident_bytes(process)
        stalled = box.exec("yes | head -c 2000000000; touch done", max_output_bytes=256 * MIB)
        await box.output("until [ -e done ]; do sleep 0.1; done")
        growth = resident_bytes(process, "VmHWM") - before
        stalled.cancel()
    measure = "the service's peak growth, for 2 GB of output to a stalled reader"
    yield Figure(measure, mib(growth), "under 50 MiB", growth < 50 * MIB)


async def idle() -> Figures:
    def usage(box: Box) -> tuple[int, float]:
        """Memory as `docker stats` counts it, and CPU seconds."""
        stats = engine().api.stats(f"workcell-{box.id}", stream=False, one_shot=True)
        memory = stats["memory_stats"]
        cached = memory["stats"].get("total_inactive_file", memory["stats"]["inactive_file"])
        return memory["usage"] - cached, stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9

    async with service() as (_, stub):
        box = await create(stub)
        await box.run("true")
        await asyncio.sleep(1)
        _, cpu_before = usage(box)
        await asyncio.sleep(IDLE_SECONDS)
        memory, cpu = usage(box)
        await stub.ListDirectory(pb.ListDirectoryRequest(sandbox_id=box.id))
        with_worker, _ = usage(box)
    yield Figure(
        "an idle sandbox",
        f"{mib(memory)}, and {ms(cpu - cpu_before)} of CPU in {IDLE_SECONDS} s",
        "15 MiB, no measurable CPU",
        memory <= 15 * MIB and cpu - cpu_before < 0.001,
    )
    yield Figure("the same within five minutes of a file operation", mib(with_worker))


async def many() -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        process = ServiceProcess("sandbox_service", folder, WORKCELL_POOL_SIZE=0)
        async with process, process.channel() as channel:
            stub = Stub(channel)
            boxes = [await create(stub)]
            try:
                one = await median_seconds(partial(boxes[0].run, **TRUE), WARM_RUNS)
                while len(boxes) < 100:
                    boxes += await asyncio.gather(*(create(stub) for _ in range(3)))
                turns = iter(boxes * 10)
                all_live = await median_seconds(lambda: next(turns).run(**TRUE), 10 * len(boxes))
                await process.kill()
                before = time.perf_counter()
                await process.start()
                await asyncio.gather(*(_when_ready(box) for box in boxes))
                restart = time.perf_counter() - before
            finally:
                await asyncio.gather(*(box.delete() for box in boxes))
    yield Figure(
        "warm p50, in turn across 100 live sandboxes",
        f"{ms(all_live)}, against {ms(one)} with one",
        "within twice",
        all_live <= 2 * one,
    )
    yield Figure("after SIGKILL, from the new start until all 100 have answered", ms(restart))


def _when_ready(box: Box) -> Awaitable[object]:
    request = pb.GetSandboxRequest(sandbox_id=box.id)
    return box.stub.GetSandbox(request, wait_for_ready=True)


async def throwaway() -> Figures:
    async def rate(run: Callable[[], Awaitable[object]], drain: Callable[[], bool]) -> float:
        async def count() -> int:
            runs = 0
            while time.perf_counter() < before + SUSTAINED_SECONDS:
                await run()
                runs += 1
            return runs

        before = time.perf_counter()
        runs = sum(await asyncio.gather(*(count() for _ in range(CONCURRENCY))))
        await eventually(drain)
        return runs / (time.perf_counter() - before)

    async with service(WORKCELL_POOL_SIZE=2) as (process, stub):
        ours = await rate(
            lambda: collect(stub.Exec(pb.ExecRequest(**TRUE))),
            lambda: len(containers_of(process)) <= 2,
        )
    theirs = await rate(lambda: asyncio.to_thread(peers.docker_run_rm, engine()), lambda: True)
    yield Figure(
        f"throwaway `Exec` for a minute, {CONCURRENCY} at a time, removal included",
        f"{ours:.1f} a second, against {theirs:.1f} for `docker run --rm`",
        "no slower",
        ours >= theirs,
    )


async def disk() -> Figures:
    write = "for i in range(10**6): open(str(i), 'wb').write(bytes({}))"
    writers = [
        (256, "one big file", ["dd", "if=/dev/zero", "of=big", "bs=1M"]),
        (256, "files of 64 MiB", ["python3", "-c", write.format(64 * MIB)]),
        (256, "files of 1 MiB", ["python3", "-c", write.format(MIB)]),
        # Some disks take over a millisecond to delete each file.
        (32, "files of 4 KiB", ["python3", "-c", write.format(4096)]),
    ]
    async with service() as (_, stub):
        for limit, name, argv in writers:
            used = []
            async with await create(stub, limits={"disk_bytes": limit * MIB}) as box:
                for _ in range(5):
                    if (ran := await box.run(argv=argv)).reason != "DISK_LIMIT":
                        raise RuntimeError(ran)
                    used.append(int((await box.output("du -sk .")).split()[0]) * 1024)
                    await box.output(CLEAN_UP)
            measure = f"overshoot of a {limit} MiB disk limit by {name}, worst of 5"
            yield Figure(measure, mib(max(used) - limit * MIB))


BENCHMARKS = [code, start, files, output, idle, many, throwaway, disk]
