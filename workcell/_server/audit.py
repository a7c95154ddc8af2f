"""The audit log: a JSON line for each call, with its ids and none of its content."""

import atexit
import errno
import json
import os
import queue
import shutil
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache, partial
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from workcell._common.fields import is_repeated
from workcell._server.logs import log
from workcell._server.masking import Masker, mask_well_known_keys
from workcell.errors import ConfigurationError
from workcell.settings import default_reserve

FILE_BYTES = 64 * 1024 * 1024
OLDER_FILES = 15
DISK_SHARE = 1 / 16  # the most that all of the files take
MAX_ID_CHARS = 200
REMEMBERED_IDS = 1024  # a task's or a sandbox's comes again and again, and is masked once
MAX_WAITING_LINES = 10_000
BATCH_LINES = 32  # files rotate between writes, so a write must be small beside a file
# Between writes, so that a busy service opens the file once for many calls.
PAUSE_SECONDS = 0.005
STOP_SECONDS = 2
# For calls with no valid token, or anyone could push the older files out. Then one line a second.
ANONYMOUS_BURST = 1000

_Record = tuple[float, dict[str, object]]
"""A time, and the rest of a line."""


class AuditLog:
    """A thread of its own makes the lines and writes them, so that no call waits for either."""

    def __init__(self, path: Path, masker: Masker, reserve_bytes: int | None = None) -> None:
        self._path = path
        self._mask = lru_cache(REMEMBERED_IDS)(partial(_masked_id, masker))
        self._anonymous_until = 0.0
        self._omitted = 0
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch()
            disk_bytes = shutil.disk_usage(path.parent).total
        except OSError as error:
            raise ConfigurationError(
                f"Can't write the audit log: {error}. Set WORKCELL_AUDIT_DIR to a writable folder."
            ) from None
        self._file_bytes = min(FILE_BYTES, int(disk_bytes * DISK_SHARE) // (OLDER_FILES + 1))
        self._reserve_bytes = reserve_bytes or default_reserve(disk_bytes)
        self._waiting: queue.SimpleQueue[_Record | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._keep_writing, name="audit", daemon=True)
        self._writer.start()
        atexit.register(self.close)

    def close(self) -> None:
        """Returns when the lines so far are written."""
        self._waiting.put(None)
        self._writer.join(STOP_SECONDS)

    def write(self, ids: dict[str, str], **facts: object) -> None:
        if facts.get("token", "") is None:
            now = time.monotonic()
            if self._anonymous_until - now > ANONYMOUS_BURST - 1:
                self._omitted += 1
                return
            self._anonymous_until = max(self._anonymous_until, now) + 1
            if self._omitted:
                facts["omitted"], self._omitted = self._omitted, 0
        record = time.time(), facts | ids
        if self._waiting.qsize() < MAX_WAITING_LINES:
            self._waiting.put(record)
        else:
            log.error("audit_not_written", cause="the disk can't keep up", record=_line(record))

    def _keep_writing(self) -> None:
        while True:
            batch = [self._waiting.get()]
            batch += [self._waiting.get() for _ in range(min(self._waiting.qsize(), BATCH_LINES))]
            if lines := [_line(record) for record in batch if record]:
                self._append(lines)
            if None in batch:
                return
            if self._waiting.empty():
                time.sleep(PAUSE_SECONDS)

    def _append(self, lines: list[str]) -> None:
        try:
            if shutil.disk_usage(self._path.parent).free < self._reserve_bytes:
                raise OSError(errno.ENOSPC, "Only the disk's reserve is free")
            data = "\n".join([*lines, ""]).encode()
            if not self._append_if_it_fits(data):
                self._rotate()
                self._append_if_it_fits(data)
        except OSError as error:
            for line in lines:
                log.error("audit_not_written", cause=error, record=line)

    def _append_if_it_fits(self, data: bytes) -> bool:
        """Opens the file each time, so that the operator may move it away."""
        with self._path.open("ab") as file:
            if (size := os.fstat(file.fileno()).st_size) and size + len(data) > self._file_bytes:
                return False
            file.write(data)
        return True

    def _rotate(self) -> None:
        paths = [self._path, *(Path(f"{self._path}.{age + 1}") for age in range(OLDER_FILES))]
        for newer, older in reversed(list(pairwise(paths))):
            with suppress(FileNotFoundError):
                newer.replace(older)

    def masked(self, value: str) -> str:
        """Callers choose some ids, and may paste anything for the others."""
        return self._mask(value[: 4 * MAX_ID_CHARS])

    def ids_in(self, message: Message) -> dict[str, str]:
        found = ((name, read(message)) for name, read in _id_fields(message.DESCRIPTOR))
        return {name: self.masked(value) for name, value in found if value}


def _line(record: _Record) -> str:
    moment, facts = record
    return json.dumps({"time": datetime.fromtimestamp(moment, UTC).isoformat(), **facts})


def _masked_id(masker: Masker, value: str) -> str:
    return mask_well_known_keys(masker.text(value))[:MAX_ID_CHARS]


@cache
def _id_fields(kind: Any) -> list[tuple[str, "attrgetter[str]"]]:
    """Its own fields that end in `_id`, and the id of a resource that it holds."""
    found = []
    for field in _single(kind):
        if field.type == field.TYPE_STRING and field.name.endswith("_id"):
            found.append((field.name, attrgetter(field.name)))
        for inner in _single(field.message_type) if field.message_type else ():
            if inner.name in ("id", "task_id", "artifact_id"):
                name = f"{field.name}_id" if inner.name == "id" else inner.name
                found.append((name, attrgetter(f"{field.name}.{inner.name}")))
    return found


def _single(kind: Any) -> list[FieldDescriptor]:
    return [field for field in kind.fields if not is_repeated(field)]
