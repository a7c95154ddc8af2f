"""Counts the values in a request without parsing it.

Two bytes on the wire can become a hundred in memory, so the limit on a request's bytes does not
bound what it costs.
"""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from workcell._server.offloading import offload, time_sliced
from workcell.errors import InvalidArgumentError

M = TypeVar("M", bound=Message)

MAX_VALUES = 100_000
# Counting this many takes less time than handing the work to a thread.
INLINE_VALUES = 200
SLICE_BYTES = 64 * 1024

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BITS = 70


async def parse_message(kind: type[M], data: bytes) -> M:
    try:
        if len(data) > 2 * INLINE_VALUES:
            names = _fields(kind.DESCRIPTOR, data)
            if sum(1 for _ in zip(range(INLINE_VALUES), names, strict=False)) == INLINE_VALUES:
                await offload(_check_count, names)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        raise InvalidArgumentError(
            "BAD_REQUEST", f"This is not a {kind.DESCRIPTOR.name} in protobuf's binary form."
        ) from None


def check_json(body: bytes, most: int = MAX_VALUES) -> None:
    """Every value in an object or a list follows a comma or a bracket that is in no string."""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(body))("replace")
    count, is_in_string, backslash = 0, False, ""
    for start in range(0, len(body), SLICE_BYTES):
        text = backslash + decoder.decode(body[start : start + SLICE_BYTES])
        text = text.replace("\\\\", "").replace('\\"', "")
        backslash = "\\" * text.endswith("\\")
        parts = text.split('"')
        outside = "".join(parts[is_in_string::2])
        is_in_string ^= len(parts) % 2 == 0
        count += sum(map(outside.count, ",[{"))
        if count > most:
            raise _too_many(most)


def _check_count(names: Iterator[str]) -> None:
    counts: Counter[str] = Counter()
    for count, name in enumerate(time_sliced(names), INLINE_VALUES + 1):
        counts[name] += 1
        if count > MAX_VALUES:
            raise _too_many(MAX_VALUES, f", most of them in {counts.most_common(1)[0][0]}")


def _too_many(most: int, where: str = "") -> InvalidArgumentError:
    return InvalidArgumentError(
        "TOO_LARGE",
        f"The request has over {most:,} values{where}. Send fewer, and many files as an archive.",
    )


def _fields(kind: Any, data: bytes) -> Iterator[str]:
    """For each field at any depth, the name of the request's own field that holds it.

    Packed numbers count as one, since they take at most eight times their size.
    """
    inside, at, top = [(kind, len(data))], 0, ""
    while at < len(data):
        while at >= inside[-1][1]:
            inside.pop()
        tag, at = _varint(data, at)
        field = inside[-1][0].fields_by_number.get(tag >> 3)
        if len(inside) == 1:
            top = field.name if field else "unknown fields"
        yield top
        if tag & 7 == _VARINT:
            _, at = _varint(data, at)
        elif tag & 7 == _LENGTH_DELIMITED:
            size, at = _varint(data, at)
            if field and field.message_type:
                inside.append((field.message_type, at + size))
            else:
                at += size
        elif tag & 7 in _FIXED_BYTES:
            at += _FIXED_BYTES[tag & 7]
        else:
            raise DecodeError


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, _MAX_VARINT_BITS, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise DecodeError
