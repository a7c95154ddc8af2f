"""Runs in a sandbox, on its own Python: keeps its Jupyter kernels, and runs cells on them.

It takes one request on each connection, as a line of JSON, and answers with events. An event is a
line with its kind and the sizes of its fields, and then the fields in UTF-8. The process outlives a
restart or an upgrade of the service, so a key or a kind keeps its meaning. The image chooses the
Python, so this must run on 3.8. It is one file, because the service sends it to `python -`.
"""

from __future__ import annotations

import asyncio
import errno
import hmac
import json
import os
import re
import signal
import site
import socket
import sys
import time
import uuid
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

EXIT_NO_KERNEL = 3
KEY_VARIABLE = "WORKCELL_KERNEL_KEY"

MAX_KERNELS = 8
MAX_UNFINISHED_CELLS = 64
MAX_REQUEST_BYTES = 8 << 20  # JSON may take six bytes for one of the code's
START_SECONDS = 60
INTERRUPT_GRACE_SECONDS = 5
# A kernel ignores a signal that comes just before the cell starts.
INTERRUPT_AGAIN_SECONDS = 2
# A kernel goes idle with no reply if it failed, or was interrupted, as it made one.
REPLY_SECONDS = 2
POLL_SECONDS = 0.1

# By default a gRPC client refuses a message of 4 MiB.
MAX_RESULT_BYTES = 4_000_000
MAX_RESULT_FORMS = 32
MAX_TEXT_CHARS = 64 * 1024
MAX_DIAGNOSTIC_BYTES = 1000
# Charged for each event, so that many tiny ones take no more memory than a few large ones.
EVENT_COST_BYTES = 64
# Past these, the oldest finished cells lose their events, and later their ids.
MAX_KEPT_BYTES = 16 << 20
MAX_KEPT_CELLS = 256
MAX_REMEMBERED_IDS = 10_000

# It also lets whoever masks secrets recognise the half of one beside it.
CUT_MARK = "…"

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_NO_REPLY: dict[str, Any] = {
    "status": "error",
    "ename": "KernelError",
    "evalue": "The kernel did not say how the cell ended. The variables are kept.",
}
_UNEXPLAINED = "ended when the sandbox was paused or copied, or its processes were killed"


class RefusalError(Exception):
    """The cell has not run. The arguments are a reason and a message."""


def encode(kind: str, *fields: str) -> bytes:
    data = [field.encode(errors="replace") for field in fields]
    return b"".join([" ".join([kind, *(str(len(each)) for each in data)]).encode(), b"\n", *data])


def plain(text: str) -> str:
    """Without colours, and without its middle if it is long."""
    text, half = _TERMINAL_CODES.sub("", text), MAX_TEXT_CHARS // 2
    return text if len(text) <= MAX_TEXT_CHARS else text[:half] + CUT_MARK + text[-half:]


async def finishes(work: Awaitable[object], seconds: float) -> bool:
    """Cancels the work if it takes longer."""
    task = asyncio.ensure_future(work)
    await asyncio.wait([task], timeout=seconds)
    return not task.cancel()


class Cell:
    """One request, and its events so far."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.events: list[bytes] = []
        self.size = 0
        self.is_finished = False
        self.is_interrupted = False
        self.deadline: float = time.monotonic() + request["timeout"]
        self._is_full = False
        self._changed = asyncio.Event()

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def must_stop(self) -> bool:
        return self.is_interrupted or self.seconds_left <= 0

    def add(self, event: bytes) -> None:
        self.events.append(event)
        self.size += len(event) + EVENT_COST_BYTES
        self._changed.set()

    def add_text(self, stream: str, text: str) -> None:
        for start in range(0, len(text), MAX_TEXT_CHARS):
            if self._is_full:
                return
            piece = text[start : start + MAX_TEXT_CHARS]
            if len(data := piece.encode(errors="replace")) <= self._room:
                self.add(encode(stream, piece))
            else:
                self.add(encode(stream, data[: self._room].decode(errors="ignore") + CUT_MARK))
                self._overflow()

    def add_result(self, kind: str, data: dict[str, Any]) -> None:
        fields: list[str] = []
        size = 0
        for media_type, text in sorted(_forms(data), key=lambda form: len(form[1])):
            size += len(f"{media_type}{text}".encode(errors="replace"))
            if size <= MAX_RESULT_BYTES:
                fields += [media_type, text]
            else:
                note = (
                    f"[a result's {media_type} was dropped: it is over {MAX_RESULT_BYTES:,} bytes]"
                )
                self.add_text("stderr", f"{note}\n")
        if len(event := encode(kind, *fields)) > self._room:
            self._overflow()
        elif fields:
            self.add(event)

    def fail(self, kind: str, name: str, message: str, traceback: str = "") -> None:
        self.add(encode(kind, plain(name), plain(message), plain(traceback)))

    def fail_unstarted(self) -> None:
        if self.is_interrupted:
            message = "The cell never started, because it was interrupted."
            self.fail("interrupted", "KeyboardInterrupt", message)
        else:
            message = "The cell never started, because an earlier one in its context still runs."
            self.fail("timeout", "TimeoutError", message)

    def finish(self) -> None:
        self.request["code"] = ""
        self.is_finished = True
        self._changed.set()

    async def send(self, writer: asyncio.StreamWriter, offset: int) -> None:
        while offset < len(self.events) or not self.is_finished:
            if offset < len(self.events):
                writer.write(self.events[offset])
                offset += 1
                await writer.drain()
            else:
                self._changed.clear()
                await self._changed.wait()
        writer.write(encode("end"))

    @property
    def _room(self) -> int:
        return 0 if self._is_full else max(0, int(self.request["max_output_bytes"]) - self.size)

    def _overflow(self) -> None:
        if not self._is_full:
            self._is_full, most = True, self.request["max_output_bytes"]
            self.add(encode("stderr", f"\n[the output past {most:,} bytes was dropped]\n"))


def _forms(data: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for media_type, value in list(data.items())[:MAX_RESULT_FORMS]:
        is_text = isinstance(value, str) and not media_type.endswith("json")
        yield media_type, value if is_text else json.dumps(value)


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
        while not await finishes(running.done.wait(), POLL_SECONDS) and await self.is_alive():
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
        name = _context_of(request)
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


def _context_of(request: dict[str, Any]) -> str:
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
                cell.is_interrupted |= _context_of(cell.request) == _context_of(request)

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


if __name__ == "__main__":
    main(*sys.argv[1:])
