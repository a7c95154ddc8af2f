"""Starting a Jupyter kernel, running a cell on it, and interrupting or ending it."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import time
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox_service.kernel_server.cell import MAX_TEXT_CHARS, Cell, RefusalError, encode, plain
from sandbox_service.kernel_server.execution import Execution

START_SECONDS = 60
INTERRUPT_GRACE_SECONDS = 5
# A kernel ignores a signal that comes just before the cell starts.
INTERRUPT_AGAIN_SECONDS = 2
POLL_SECONDS = 0.1
MAX_DIAGNOSTIC_BYTES = 1000


class Kernel:
    """One kernel's process, and the connection to it."""

    def __init__(self, language: str, connection_file: Path) -> None:
        from jupyter_client import AsyncKernelManager
        from jupyter_client.kernelspec import KernelSpecManager

        self.fate = ""
        """Set once it has ended. It finishes the sentence "The kernel ..."."""
        self.loss = ""
        """What its first cell is told of the kernel before it."""
        self._is_python = language == "python"
        # With no folders to search, `python3` is the ipykernel of this very interpreter.
        specs = KernelSpecManager(kernel_dirs=[]) if self._is_python else KernelSpecManager()
        self._manager = AsyncKernelManager(
            kernel_name="python3" if self._is_python else _kernel_for(language, specs),
            kernel_spec_manager=specs,
            connection_file=str(connection_file),
        )
        self._diagnostics = b""
        self._readers: list[asyncio.Task[None]] = []
        self._running: Execution | None = None

    async def start(self, workspace: str) -> None:
        import zmq

        errors, errors_in = os.pipe()
        asyncio.get_running_loop().add_reader(errors, self._read_diagnostics, errors)
        # The history would be a database in the home folder, with a write for each cell.
        arguments = ["--HistoryManager.enabled=False"] * self._is_python
        try:
            try:
                await self._manager.start_kernel(
                    cwd=workspace, extra_arguments=arguments, stderr=errors_in
                )
            finally:
                os.close(errors_in)
            self._client = self._manager.client()
            # A kernel drops what a full queue can't take, even the word that a cell has ended.
            self._client.context.setsockopt(zmq.RCVHWM, 0)
            self._client.start_channels(stdin=False, hb=False, control=False)
            await self._client.wait_for_ready(timeout=START_SECONDS)
        except Exception as error:
            if self._manager.has_kernel:
                await self.is_alive()
            await self.end(f"failed ({error})")
            said = " ".join(plain(self._diagnostics.decode(errors="replace")).split())
            message = f"As it started, the kernel {self.fate}. {said}".strip()
            raise RefusalError("KERNEL_FAILED", message) from None
        sources = (self._client.iopub_channel.socket, self._client.shell_channel.socket)
        self._readers = [asyncio.create_task(self._read(source)) for source in sources]

    @property
    def has_started(self) -> bool:
        return bool(self._readers)

    async def is_alive(self) -> bool:
        if not self.fate and (code := await self._manager.provisioner.poll()) is not None:
            await self.end(_fate_of(code))
        return not self.fate

    async def end(self, fate: str) -> None:
        """Also kills the processes that its cells started, unless they have left its group."""
        if self.fate:
            return
        self.fate = fate
        for reader in self._readers:
            reader.cancel()
        if self._manager.has_kernel:
            with suppress(ProcessLookupError):
                await self._manager.shutdown_kernel(now=True)
        if hasattr(self, "_client"):
            self._client.context.destroy(linger=0)

    async def run(self, cell: Cell) -> None:
        if self.loss:
            cell.add(encode("state_lost", self.loss))
            self.loss = ""
        sent = self._client.execute(cell.request["code"], allow_stdin=False, stop_on_error=False)
        self._wake_reader()
        self._running = running = Execution(sent, cell)
        try:
            was_signalled, was_late = await self._supervise(running)
        finally:
            self._running = None
        if running.asks_to_exit:
            await self.end("exited")
        name, message, traceback = running.error or ("", "", "")
        late = f"The cell ran past its timeout of {cell.request['timeout']:g} s"
        if self.fate and was_late:
            message = f"{late}, and did not stop when interrupted. The variables are gone."
            cell.fail("killed", "TimeoutError", message)
        elif self.fate:
            cell.fail("died", "KernelDied", f"The kernel {self.fate}. The variables are gone.")
        elif was_late:
            message = f"{late}, and was interrupted. The variables are kept."
            cell.fail("timeout", "TimeoutError", message, traceback)
        elif was_signalled:
            message = "The cell was interrupted. The variables are kept."
            cell.fail("interrupted", "KeyboardInterrupt", message, traceback)
        elif running.error:
            cell.fail("exception", name, message, traceback)

    async def _supervise(self, running: Execution) -> tuple[bool, bool]:
        """Waits for the end of the cell or of the kernel.

        Says whether it signalled the cell, and whether it did so past the timeout. Only the timeout
        kills a kernel: Ctrl-C during a long call of native code must not cost the variables.
        """
        first_late_signal = last_signal = 0.0
        while not await _finishes(running.done.wait(), POLL_SECONDS) and await self.is_alive():
            now = time.monotonic()
            if first_late_signal and now - first_late_signal >= INTERRUPT_GRACE_SECONDS:
                await self.end("was killed, because a cell did not stop when interrupted")
            elif running.cell.must_stop and now - last_signal >= INTERRUPT_AGAIN_SECONDS:
                last_signal = now
                if running.cell.seconds_left <= 0:
                    first_late_signal = first_late_signal or now
                await self._interrupt()
        return bool(last_signal), bool(first_late_signal)

    async def _interrupt(self) -> None:
        await self._manager.interrupt_kernel()
        # In a cell that awaits, ipykernel heeds the signal only once a message wakes its loop.
        if not self.fate:
            self._client.kernel_info()
            self._wake_reader()

    def _wake_reader(self) -> None:
        """A send can use up the socket's one signal that it has a reply, and no other would come.

        The client sends past pyzmq's async socket, which looks again when asked for its events.
        """
        import zmq

        self._client.shell_channel.socket.get(zmq.EVENTS)

    async def _read(self, source: Any) -> None:
        """Also between cells, or what an earlier cell's threads print would pile up.

        It takes the raw frames, because the client would spend time parsing each message's dates.
        """
        while True:
            frames = await source.recv_multipart()
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # a malformed message
                _, header, parent, _, content, *_ = self._client.session.feed_identities(frames)[1]
                if self._running and json.loads(parent).get("msg_id") == self._running.id:
                    text = content.decode(errors="replace")
                    self._running.receive(json.loads(header)["msg_type"], json.loads(text))
            await asyncio.sleep(0)  # A flood of messages must not hold up the timeout.

    def _read_diagnostics(self, fd: int) -> None:
        data = os.read(fd, MAX_TEXT_CHARS)
        self._diagnostics = (self._diagnostics + data)[-MAX_DIAGNOSTIC_BYTES:]
        if not data:
            asyncio.get_running_loop().remove_reader(fd)
            os.close(fd)


async def _finishes(work: Awaitable[object], seconds: float) -> bool:
    """Cancels the work if it takes longer."""
    task = asyncio.ensure_future(work)
    await asyncio.wait([task], timeout=seconds)
    return not task.cancel()


def _kernel_for(language: str, specs: Any) -> str:
    languages = {
        name: found["spec"].get("language", "").lower()
        for name, found in sorted(specs.get_all_specs().items())
    }
    if language in languages:
        return language
    for name, own in languages.items():
        if own == language:
            return str(name)
    raise RefusalError(
        "NO_KERNEL",
        f"The sandbox has no Jupyter kernel for {language!r}, only: {', '.join(languages)}. Add "
        "one to the spec's toolchains, or install it in the sandbox.",
    )


def _fate_of(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, as happens at the sandbox's memory limit"
    if code < 0:
        return f"died of signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
