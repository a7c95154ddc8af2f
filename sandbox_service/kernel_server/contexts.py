"""Which kernel a cell runs on, and when. What must outlast a pause is kept in files."""

from __future__ import annotations

import asyncio
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from sandbox_service.kernel_server.cell import Cell, RefusalError
from sandbox_service.kernel_server.kernel import POLL_SECONDS, Kernel

MAX_KERNELS = 8
MAX_REMEMBERED_IDS = 10_000

_UNEXPLAINED = "ended when the sandbox was paused or copied, or its processes were killed"


class Contexts:
    """The kernels by name. A file for each outlives it, so that its loss can be reported."""

    def __init__(self, folder: Path, workspace: str) -> None:
        self._folder = folder
        self._workspace = workspace
        self._kernels: dict[str, Kernel] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        for stale in folder.glob("*.json"):  # Earlier kernels' connection files.
            stale.unlink()

    async def run(self, cell: Cell, ids: CellIds) -> None:
        request = cell.request
        name = context_of(request)
        if request["restart"] and (kernel := self._kernels.get(name)) and kernel.has_started:
            await kernel.end("was restarted")  # Out of turn, since a cell may be running.
        turn = self._turns.setdefault(name, asyncio.Lock())
        if not await _takes(turn, cell):
            cell.fail_unstarted()
            return
        try:
            if request["restart"]:
                await self._forget(name)
            kernel = await self._ready(name, cell) if request["code"] else None
            ids.remember(request["id"], request["fingerprint"])
            if cell.is_interrupted:
                cell.fail_unstarted()
            elif kernel:
                await kernel.run(cell)
        finally:
            turn.release()

    async def _forget(self, name: str) -> None:
        if kernel := self._kernels.pop(name, None):
            await kernel.end("was restarted")
        self._mark_of(name).unlink(missing_ok=True)

    async def _ready(self, name: str, cell: Cell) -> Kernel:
        if (kernel := self._kernels.get(name)) and await kernel.is_alive():
            return kernel
        await self._drop_dead()
        if len(self._kernels) >= MAX_KERNELS:
            raise RefusalError(
                "TOO_MANY_CONTEXTS",
                f"A sandbox has at most {MAX_KERNELS} contexts. To free one, send it `restart` "
                "with no code.",
            )
        self._folder.mkdir(parents=True, exist_ok=True)
        started, mark = time.monotonic(), self._mark_of(name)
        kernel = Kernel(cell.request["language"], self._folder / f"{uuid.uuid4()}.json")
        self._kernels[name] = kernel
        try:
            await kernel.start(self._workspace)
        except RefusalError:
            self._kernels.pop(name, None)
            raise
        cell.deadline += time.monotonic() - started
        if mark.exists():
            fate = mark.read_text() or _UNEXPLAINED
            kernel.loss = (
                f"The earlier kernel {fate}. Its variables are gone, and the files are kept."
            )
        mark.write_text("")
        return kernel

    async def _drop_dead(self) -> None:
        for name, kernel in list(self._kernels.items()):
            if kernel.has_started and not await kernel.is_alive():
                self._kernels.pop(name, None)
                with suppress(OSError):  # The disk is full.
                    self._mark_of(name).write_text(kernel.fate)

    def _mark_of(self, name: str) -> Path:
        return self._folder / f"{name}.used"


def context_of(request: dict[str, Any]) -> str:
    return f"{request['language']}@{request['context']}"


async def _takes(turn: asyncio.Lock, cell: Cell) -> bool:
    """False if the cell must stop before its turn comes."""
    taking = asyncio.ensure_future(turn.acquire())
    while True:
        await asyncio.wait([taking], timeout=min(POLL_SECONDS, cell.seconds_left))
        if taking.done() or cell.must_stop:
            return not taking.cancel()


class CellIds:
    """The ids of the cells that have run. They are on disk, so that a pause forgets none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.fingerprints: dict[str, str] = {}
        with suppress(OSError):
            self.fingerprints = dict(re.findall(r"^(\w+) (\w+)$", path.read_text(), re.MULTILINE))

    def remember(self, cell_id: str, fingerprint: str) -> None:
        if not cell_id:
            return
        self.fingerprints[cell_id], added, mode = fingerprint, [(cell_id, fingerprint)], "a"
        if len(self.fingerprints) > 2 * MAX_REMEMBERED_IDS:
            added, mode = list(self.fingerprints.items())[-MAX_REMEMBERED_IDS:], "w"
            self.fingerprints = dict(added)
        with suppress(OSError), self._path.open(mode) as file:  # A cell may empty a full disk.
            file.writelines(f"{each} {its}\n" for each, its in added)
