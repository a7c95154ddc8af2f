"""Runs in the peer's container. Prints the median seconds of SWE-ReX's `execute` of `true`."""

import asyncio
import statistics
import subprocess
import sys
import time

from swerex.runtime.abstract import Command
from swerex.runtime.remote import RemoteRuntime

SERVER = ["-m", "swerex", "--host", "127.0.0.1", "--port", "8000", "--auth-token", "token"]


async def measure(runs: int) -> float:
    runtime = RemoteRuntime(host="http://127.0.0.1", port=8000, auth_token="token")
    await runtime.wait_until_alive(timeout=60)
    times = []
    for _ in range(runs):
        before = time.perf_counter()
        await runtime.execute(Command(command=["true"], check=True))
        times.append(time.perf_counter() - before)
    return statistics.median(times)


quiet = subprocess.DEVNULL
with subprocess.Popen([sys.executable, *SERVER], stdout=quiet, stderr=quiet) as server:
    try:
        print(asyncio.run(measure(int(sys.argv[1]))))
    finally:
        server.kill()
