"""The `workcell` command as a user runs it."""

import asyncio
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.services import WAIT_SECONDS

WORKCELL = Path(sys.executable).with_name("workcell")


@dataclass
class Ended:
    code: int
    output: bytes
    err: str

    @property
    def out(self):
        return self.output.decode()


async def start(*command, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    return await asyncio.create_subprocess_exec(*map(str, command), **pipes | options)


async def finish(process, stdin=b"", seconds=WAIT_SECONDS):
    try:
        output, err = await asyncio.wait_for(process.communicate(stdin), seconds)
    finally:
        if process.returncode is None:
            process.kill()
    return Ended(process.returncode, output, err.decode())


async def run(*command, stdin=b"", seconds=WAIT_SECONDS, **options):
    return await finish(await start(*command, **options), stdin, seconds)


async def read_until(stream, text):
    return (await asyncio.wait_for(stream.readuntil(text.encode()), WAIT_SECONDS)).decode()
