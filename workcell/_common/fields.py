"""What protobuf's releases say of a field in different ways."""

from typing import Any


def is_repeated(field: Any) -> bool:
    """True of a map too. Protobuf 5 has no `is_repeated`, and protobuf 7 has no `label`."""
    return isinstance(field.default_value, list)
