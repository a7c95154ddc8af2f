"""Jupyter's messages about a cell."""

from __future__ import annotations

import asyncio
from typing import Any

from sandbox_service.kernel_server.cell import Cell, plain

# A kernel goes idle with no reply if it failed, or was interrupted, as it made one.
REPLY_SECONDS = 2

_NO_REPLY: dict[str, Any] = {
    "status": "error",
    "ename": "KernelError",
    "evalue": "The kernel did not say how the cell ended. The variables are kept.",
}


class Execution:
    """Turns the Jupyter messages of one cell into its events."""

    def __init__(self, message_id: str, cell: Cell) -> None:
        self.id = message_id
        self.cell = cell
        self.error: tuple[str, str, str] | None = None
        self.asks_to_exit = False
        self.done = asyncio.Event()
        self._reply: dict[str, Any] | None = None
        self._reply_timer: asyncio.TimerHandle | None = None  # Set once the kernel is idle.

    def receive(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "stream":
            stream = "stderr" if content["name"] == "stderr" else "stdout"
            self.cell.add_text(stream, content["text"])
        elif kind == "execute_result":
            self.cell.add_result("value", content["data"])
        elif kind in ("display_data", "update_display_data"):
            self.cell.add_result("display", content["data"])
        elif kind == "error":
            self.error = _error_in(content)
        elif kind == "execute_reply":
            self._reply = content
        elif kind == "status" and content["execution_state"] == "idle":
            self._reply_timer = asyncio.get_running_loop().call_later(REPLY_SECONDS, self._finish)
        if self._reply and self._reply_timer:  # They come on different sockets, in either order.
            self._reply_timer.cancel()
            self._finish()

    def _finish(self) -> None:
        if self.done.is_set():
            return
        self.done.set()
        reply = self._reply or _NO_REPLY
        # A cell can show an exception that it has handled, and fail without showing one.
        if reply.get("status") == "error":
            self.error = self.error or _error_in(reply)
        elif self.error:
            self.cell.add_text("stderr", f"{plain(self.error[2])}\n")
            self.error = None
        for payload in reply.get("payload", []):
            if payload["source"] == "page":  # as `len?` gives
                self.cell.add_text("stdout", plain(payload["data"]["text/plain"]))
            elif payload["source"] == "ask_exit":
                self.asks_to_exit = not payload.get("keepkernel")


def _error_in(content: dict[str, Any]) -> tuple[str, str, str]:
    name, message = content.get("ename") or "Error", content.get("evalue") or ""
    return str(name), str(message), "\n".join(content.get("traceback") or [])
