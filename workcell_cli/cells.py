"""A cell's events, for people."""

import asyncio
import base64
import itertools
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from workcell.sandbox import v1 as pb
from workcell_cli.command_io import Output
from workcell_cli.terminal import notify


async def show_cell(events: AsyncIterator[pb.RunCodeResponse], images: Path | None) -> bool:
    """Gives whether the cell succeeded."""
    stdout, stderr, succeeded = Output(sys.stdout), Output(sys.stderr), True
    async for event in events:
        stdout.write(event.stdout.encode())
        stderr.write(event.stderr.encode())
        if event.HasField("state_lost"):
            notify(f"workcell: {event.state_lost.message}")
        if text := event.result.data.get("text/plain"):
            stdout.write(f"{text}\n".encode())
        if png := event.result.data.get("image/png"):
            notify(f"workcell: {await asyncio.to_thread(_save, png, images)}")
        if event.HasField("error"):
            notify(event.error.traceback or f"{event.error.name}: {event.error.message}")
            succeeded = False
    return succeeded


def _save(png: str, folder: Path | None) -> str:
    """Under a name that no file has yet. Gives what to tell the user."""
    if not folder:
        return "the cell showed an image; --images DIR saves those"
    try:
        data = base64.b64decode(png)
    except ValueError:
        return "the cell showed an image that is not in base64"
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"image-{number}.png" for number in itertools.count(1))
    while True:
        with suppress(FileExistsError), (path := next(paths)).open("xb") as file:
            file.write(data)
            return f"saved {path}"
