"""Lists, for people."""

from collections.abc import Iterable, Sequence
from datetime import UTC

from google.protobuf.timestamp_pb2 import Timestamp

from workcell_cli.terminal import literal


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = [heading, *([literal(" ".join(cell.split())) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def local_time(moment: Timestamp) -> str:
    return f"{moment.ToDatetime(UTC).astimezone():%Y-%m-%d %H:%M}" if moment.seconds else "-"
