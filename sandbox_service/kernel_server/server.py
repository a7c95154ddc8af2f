"""Takes one request on each connection, as a line of JSON, and answers with a cell's events."""

from __future__ import annotations

import asyncio
import errno
import hmac
import json
import os
import site
import socket
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sandbox_service.kernel_server.cell import Cell, RefusalError, encode
from sandbox_service.kernel_server.contexts import CellIds, Contexts, context_of

EXIT_NO_KERNEL = 3
KEY_VARIABLE = "WORKCELL_KERNEL_KEY"

MAX_UNFINISHED_CELLS = 64
MAX_REQUEST_BYTES = 8 << 20  # JSON may take six bytes for one of the code's
# Past these, the oldest finished cells lose their events.
MAX_KEPT_BYTES = 16 << 20
MAX_KEPT_CELLS = 256


class Server:
    def __init__(self, key: str, folder: Path, workspace: str) -> None:
        self._key = key
        self._contexts = Contexts(folder, workspace)
        self._ids = CellIds(folder / "cells")
        self._named: dict[str, Cell] = {}
        self._unfinished: dict[asyncio.Task[None], Cell] = {}

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            request = json.loads(await reader.readline())
            if not hmac.compare_digest(request["key"], self._key):
                return
            writer.write(encode("received"))
            if request.get("interrupt"):
                self._interrupt(request)
                writer.write(encode("end"))
            else:
                await self._follow(self._cell_for(request), request["offset"], reader, writer)
        except RefusalError as refusal:
            writer.write(encode("refusal", *refusal.args))
        finally:
            writer.close()

    async def _follow(
        self, cell: Cell, offset: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        sending = asyncio.create_task(cell.send(writer, offset))
        hanging_up = asyncio.create_task(reader.read(1))
        await asyncio.wait([sending, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        sending.cancel()
        hanging_up.cancel()
        if not cell.request["id"]:
            cell.is_interrupted = True

    def _interrupt(self, request: dict[str, Any]) -> None:
        for cell in self._unfinished.values():
            if request["id"]:
                cell.is_interrupted |= cell.request["id"] == request["id"]
            else:
                cell.is_interrupted |= context_of(cell.request) == context_of(request)

    def _cell_for(self, request: dict[str, Any]) -> Cell:
        cell = self._named.get(cell_id := request["id"])
        known = cell.request["fingerprint"] if cell else self._ids.fingerprints.get(cell_id)
        if known and known != request["fingerprint"]:
            message = "This run_id belongs to another cell. Choose a new one."
            raise RefusalError("RUN_ID_IN_USE", message)
        if cell:
            return cell
        if known or request["offset"]:
            raise RefusalError(
                "OUTPUT_EXPIRED",
                "The cell with this run_id was started before, and its events are no longer kept. "
                "It was not run again.",
            )
        if len(self._unfinished) >= MAX_UNFINISHED_CELLS:
            message = "The sandbox has too many cells under way. Wait for some to end."
            raise RefusalError("SANDBOX_BUSY", message)
        cell = Cell(request)
        if cell_id:
            self._named[cell_id] = cell
        task = asyncio.create_task(self._run(cell))
        self._unfinished[task] = cell
        task.add_done_callback(self._unfinished.pop)
        return cell

    async def _run(self, cell: Cell) -> None:
        try:
            await self._contexts.run(cell, self._ids)
        except RefusalError as refusal:
            cell.add(encode("refusal", *refusal.args))
            self._named.pop(cell.request["id"], None)
        except Exception as error:
            cell.add(encode("refusal", "KERNEL_FAILED", f"The kernel failed: {error!r}"))
        self._evict()
        cell.finish()

    def _evict(self) -> None:
        finished = [(name, cell) for name, cell in self._named.items() if cell.is_finished]
        count, size = len(finished), sum(cell.size for _, cell in finished)
        for name, cell in finished:
            if count < MAX_KEPT_CELLS and size <= MAX_KEPT_BYTES:
                break
            del self._named[name]
            count, size = count - 1, size - cell.size


async def serve(listener: socket.socket, key: str, folder: Path, workspace: str) -> None:
    handler = Server(key, folder, workspace).serve
    server = await asyncio.start_server(handler, sock=listener, limit=MAX_REQUEST_BYTES)
    await server.serve_forever()


def main(port: str, folder: str, workspace: str) -> None:
    """Exits once a server is listening, so that the service can wait for that."""
    if not find_spec("ipykernel"):
        sys.exit(EXIT_NO_KERNEL)
    import jupyter_client  # noqa: F401 (so that a broken one is reported)

    try:
        listener = socket.create_server(("127.0.0.1", int(port)))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # Another call has just started one.
            return
        raise
    # Python searches it only if it exists at the start, and `pip install` must work after that.
    with suppress(OSError):
        os.makedirs(site.getusersitepackages(), exist_ok=True)
    if os.fork():
        os._exit(0)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(nowhere, fd)
    asyncio.run(serve(listener, os.environ.pop(KEY_VARIABLE), Path(folder), workspace))
