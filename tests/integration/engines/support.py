"""What the tests of other engines share."""

import asyncio
import sys

from tests.support.services import ROOT, clean_environment


async def refusal_to_start(data_dir, **variables):
    """The one line with which the sandbox service must exit."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "sandbox_service", "--listen", "127.0.0.1:0", "--ephemeral"),
        env=clean_environment(WORKCELL_DATA_DIR=data_dir, **variables),
        cwd=ROOT,
        stdin=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    _, errors = await process.communicate(b"")  # If it does start, the end of its input stops it.
    assert process.returncode == 2, errors
    [line] = errors.decode().splitlines()
    return line
