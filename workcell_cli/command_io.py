"""Passes this process's input to a command in a sandbox, and shows that command's output."""

import asyncio
import codecs
import os
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import Future
from contextlib import suppress
from typing import TextIO

from workcell._common.channels import CHUNK_BYTES
from workcell._common.network_advice import MAX_SEARCHED_CHARS, network_causes, unlisted_hosts
from workcell.sandbox import v1 as pb
from workcell_cli.display import reason_name
from workcell_cli.terminal import notify, readable


async def show(replies: AsyncIterator[pb.ExecResponse], downloads_only: bool = False) -> int:
    stdout, stderr = Output(sys.stdout), Output(sys.stderr)
    tail = b""
    async for reply in replies:
        stdout.write(reply.stdout)
        stderr.write(reply.stderr)
        tail = (tail + reply.stdout + reply.stderr)[-MAX_SEARCHED_CHARS:]
    explain(reply.exit, tail.decode(errors="replace"), downloads_only)
    return reply.exit.code


def has_input() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def explain(ending: pb.Exit, output: str = "", downloads_only: bool = False) -> None:
    if ending.dropped_bytes:
        notify(f"workcell: {ending.dropped_bytes:,} bytes were cut from the middle of the output")
    for cause in network_causes(ending, output):
        notify(f"workcell: {cause}")
    if refused := unlisted_hosts(ending):
        options = "--allow-host and --downloads-only" if downloads_only else "--allow-host"
        notify(f"workcell: refused {', '.join(refused)}; see {options}")
    if ending.reason != pb.EXIT_REASON_EXITED:
        notify(f"workcell: the command was stopped: {reason_name(ending.reason)}")


class Output:
    """Exact bytes for a file or a pipe, and only text for a terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def write(self, data: bytes) -> None:
        if data and self._stream.isatty():
            data = readable(self._decoder.decode(data)).encode()
        if data:
            self._stream.buffer.write(data)
            self._stream.buffer.flush()


async def input_pieces() -> AsyncGenerator[bytes]:
    while data := await _read_input():
        yield data


async def _read_input() -> bytes:
    """In a daemon thread: an input that never ends must not keep this process from exiting."""
    read: Future[bytes] = Future()

    def wait() -> None:
        data = b""
        with suppress(OSError):
            data = os.read(sys.stdin.fileno(), CHUNK_BYTES)
        read.set_result(data)

    read.set_running_or_notify_cancel()
    threading.Thread(target=wait, daemon=True).start()
    return await asyncio.wrap_future(read)
