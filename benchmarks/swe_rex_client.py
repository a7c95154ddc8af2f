"""Runs in the peer's container. Prints the seconds that each `execute` of SWE-ReX's took."""

import asyncio
import subprocess
import sys
import time

from swerex.runtime.abstract import Command
from swerex.runtime.remote import RemoteRuntime

SERVER = ["-m", "swerex", "--host", "127.0.0.1", "--port", "8000", "--auth-token", "token"]


async def measure(script: str, duration: float) -> list[float]:
    runtime = RemoteRuntime(host="http://127.0.0.1", port=8000, auth_token="token")
    await runtime.wait_until_alive(timeout=60)
    times, end = [], time.perf_counter() + duration
    while (before := time.perf_counter()) < end:
        await runtime.execute(Command(command=["bash", "-c", script], check=True))
        times.append(time.perf_counter() - before)
    return times


quiet = subprocess.DEVNULL
with subprocess.Popen([sys.executable, *SERVER], stdout=quiet, stderr=quiet) as server:
    try:
        print(*asyncio.run(measure(sys.argv[1], float(sys.argv[2]))))
    finally:
        server.kill()
