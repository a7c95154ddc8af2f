"""Each tenant's computations have a thread of their own."""

import asyncio
import os
import threading

from workcell._server.offloading import offload


async def test_a_tenants_backlog_of_work_delays_only_itself():
    reading, writing = os.pipe()
    backlog = [asyncio.create_task(offload(os.read, reading, 1, tenant="a")) for _ in range(50)]
    await asyncio.sleep(0)

    assert await offload(abs, -1, tenant="b") == 1
    os.write(writing, bytes(range(50)))
    assert b"".join(await asyncio.gather(*backlog)) == bytes(range(50))
    os.close(reading)
    os.close(writing)


async def test_one_thread_serves_a_tenants_calls_in_a_row():
    threads = set()
    for _ in range(3):
        threads.add(await offload(threading.current_thread, tenant="c"))
        await asyncio.sleep(0.01)

    assert len(threads) == 1
