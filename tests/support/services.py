"""The services as real processes, which tests can stop, kill and start again."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import grpc

from tests.support import platforms
from workcell._common.channels import open_channel
from workcell.settings import Settings

DEBIAN_IMAGE = "workcell-test/debian"
BUSYBOX_IMAGE = "workcell-test/busybox"
TOKEN = "operator-token-for-tests"
AUTH = (("authorization", f"Bearer {TOKEN}"),)
WAIT_SECONDS = 90
ROOT = Path(__file__).parents[2]


def clean_environment(**variables):
    """The test's environment, with none of the developer's Workcell settings but the platform."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("WORKCELL_", "OPENROUTER_", "OTEL_"))
    }
    return inherited | {
        "WORKCELL_ENV_FILE": os.devnull,
        "WORKCELL_SANDBOX_IMAGE": DEBIAN_IMAGE,
        "WORKCELL_TOOLBOX_IMAGE": DEBIAN_IMAGE,
        **platforms.VARIABLES,
        **{name: str(value) for name, value in variables.items()},
    }


class ServiceProcess:
    """`python -m MODULE`, on a port that it keeps across restarts."""

    blocking_report = None
    """If set, services run under the detector of blocking calls, which writes to this file."""

    def __init__(self, module, data_dir, *arguments, **variables):
        self.module = module
        self.data_dir = Path(data_dir)
        self.data_dir.mkdir(parents=True, exist_ok=True)
        self.arguments = arguments
        self.environment = clean_environment(
            **{"WORKCELL_DATA_DIR": data_dir, "WORKCELL_TOKEN": TOKEN} | variables
        )
        self.log_path = self.data_dir / f"{module}.log"
        self.address = "127.0.0.1:0"
        self.process = None

    async def start(self):
        detector = ("tests.support.blocking", self.blocking_report) if self.blocking_report else ()
        with self.log_path.open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", *detector, self.module),
                *("--listen", self.address, *self.arguments),
                env=self.environment,
                cwd=ROOT,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        line = await asyncio.wait_for(self.process.stdout.readline(), WAIT_SECONDS)
        assert line.startswith(b"listening on "), self.log()
        self.address = line.decode().split()[-1]
        return self

    async def stop(self, how=signal.SIGTERM):
        if self.process.returncode is None:
            self.process.send_signal(how)
        return await asyncio.wait_for(self.process.wait(), WAIT_SECONDS)

    async def kill(self):
        await self.stop(signal.SIGKILL)

    def log(self):
        return self.log_path.read_text(errors="replace")

    def channel(self) -> grpc.aio.Channel:
        return open_channel(self.address, Settings())

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *_):
        await self.stop()


async def eventually(condition, seconds=WAIT_SECONDS):
    """Polls a plain or async function until it gives something true, and returns that."""
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if result := (await result if asyncio.iscoroutine(result) else result):
                return result
            await asyncio.sleep(0.05)
