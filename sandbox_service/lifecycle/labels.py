"""The labels by which callers find their sandboxes and checkpoints."""

import re
from collections.abc import Mapping

from workcell.errors import InvalidArgumentError

MAX_LABELS = 64
MAX_KEY_CHARS = 63
MAX_VALUE_CHARS = 256
_KEY = re.compile(rf"[A-Za-z0-9._/-]{{1,{MAX_KEY_CHARS}}}")


def check_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > MAX_LABELS:
        raise InvalidArgumentError("BAD_LABEL", f"Give at most {MAX_LABELS} labels.")
    for key, value in labels.items():
        if not _KEY.fullmatch(key):
            raise InvalidArgumentError(
                "BAD_LABEL",
                f"A label's key has 1 to {MAX_KEY_CHARS} letters, digits and `._/-`, which "
                f"{key[:100]!r} has not.",
            )
        if len(value) > MAX_VALUE_CHARS or not value.isprintable():
            raise InvalidArgumentError(
                "BAD_LABEL", f"The label {key} takes up to {MAX_VALUE_CHARS} printable characters."
            )


def has_labels(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return all(key in labels and labels[key] == value for key, value in wanted.items())
