"""A cell, and its bounded events.

An event is a line with its kind and the sizes of its fields, and then the fields in UTF-8.
"""

from __future__ import annotations

import asyncio
import json
import re
import time
from collections.abc import Iterator
from typing import Any

# By default a gRPC client refuses a message of 4 MiB.
MAX_RESULT_BYTES = 4_000_000
MAX_RESULT_FORMS = 32
MAX_TEXT_CHARS = 64 * 1024
# Charged for each event, so that many tiny ones take no more memory than a few large ones.
EVENT_COST_BYTES = 64

# It also lets whoever masks secrets recognise the half of one beside it.
CUT_MARK = "…"

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class RefusalError(Exception):
    """The cell has not run. The arguments are a reason and a message."""


def encode(kind: str, *fields: str) -> bytes:
    data = [field.encode(errors="replace") for field in fields]
    return b"".join([" ".join([kind, *(str(len(each)) for each in data)]).encode(), b"\n", *data])


def plain(text: str) -> str:
    """Without colours, and without its middle if it is long."""
    text, half = _TERMINAL_CODES.sub("", text), MAX_TEXT_CHARS // 2
    return text if len(text) <= MAX_TEXT_CHARS else text[:half] + CUT_MARK + text[-half:]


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
