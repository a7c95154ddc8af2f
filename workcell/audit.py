"""Who asked for what: a JSON line for each call, with its ids and none of its content."""

import json
import logging
from datetime import UTC, datetime
from functools import cache
from logging.handlers import RotatingFileHandler
from operator import attrgetter
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from workcell.errors import ConfigurationError
from workcell.masking import Masker, mask_well_known_keys

FILE_BYTES = 64 * 1024 * 1024
OLDER_FILES = 15
MAX_ID_CHARS = 200


class AuditLog:
    def __init__(self, path: Path, masker: Masker) -> None:
        self._masker = masker
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = RotatingFileHandler(path, maxBytes=FILE_BYTES, backupCount=OLDER_FILES)
        except OSError as error:
            raise ConfigurationError(
                f"Can't write the audit log: {error}. Set WORKCELL_AUDIT_DIR to a writable folder."
            ) from None

    def write(self, ids: dict[str, str], **facts: object) -> None:
        entry = {"time": datetime.now(UTC).isoformat(), **facts, **ids}
        self._file.emit(logging.LogRecord("audit", 0, "", 0, json.dumps(entry), (), None))

    def shown(self, value: str) -> str:
        """Callers choose some ids, and may paste anything for the others."""
        return mask_well_known_keys(self._masker.text(value[: 4 * MAX_ID_CHARS]))[:MAX_ID_CHARS]

    def ids_in(self, message: Message) -> dict[str, str]:
        found = ((name, read(message)) for name, read in _id_fields(message.DESCRIPTOR))
        return {name: self.shown(value) for name, value in found if value}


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
    return [field for field in kind.fields if not field.is_repeated]
