"""Work that outlives the call that started it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from workcell._server.logs import log
from workcell.errors import WorkcellError

Result = TypeVar("Result")


class BackgroundTasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._done)
        return task

    async def cancel(self) -> None:
        while self._running:  # Ending one may start another.
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, WorkcellError):
            log.error("task_failed", exc_info=error)
