"""The detector that every service under test runs with."""

import asyncio
import sys

from tests.support.services import ROOT, clean_environment

SERVICE = """
import asyncio, os, pathlib, sqlite3, time
from workcell.sandbox.v1 import sandbox_pb2
from workcell._server.serving import serving
from workcell.settings import Settings
from unittest.mock import AsyncMock

async def main():
    os.listdir()  # not yet serving
    service = sandbox_pb2.DESCRIPTOR.services_by_name["SandboxService"]
    gateway = AsyncMock(service=service)
    async with serving(gateway, "127.0.0.1:0", Settings(), plaintext=False):
        await asyncio.to_thread(os.listdir)
        time.sleep(0.001)
        pathlib.Path(__file__).read_bytes()
        sqlite3.connect(":memory:").execute("SELECT 1")

asyncio.run(main())
"""


async def test_it_reports_what_blocks_while_a_service_serves(tmp_path):
    (tmp_path / "careless.py").write_text(SERVICE)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.support.blocking", tmp_path / "report", "careless"),
        env=clean_environment(PYTHONPATH=f"{tmp_path}:{ROOT}"),
    )

    assert await process.wait() == 0
    lines = (tmp_path / "report").read_text().splitlines()
    assert {line.split()[0] for line in lines if "blocked" in line} == {
        *("time.sleep", "io.BufferedReader.read", "sqlite3.Connection.execute")
    }
