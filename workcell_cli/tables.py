"""Lists, for people."""

from collections.abc import Iterable, Sequence
from datetime import UTC

from google.protobuf.timestamp_pb2 import Timestamp

from workcell_cli.terminal import literal


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]], numbers: int = 0) -> None:
    """The last `numbers` columns are aligned to the right."""
    table = [heading, *([literal(" ".join(cell.split())) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligns = [str.ljust] * (len(heading) - numbers) + [str.rjust] * numbers
    for line in table:
        cells = zip(aligns, line, widths, strict=True)
        print("  ".join(align(cell, width) for align, cell, width in cells).rstrip())


def local_time(moment: Timestamp) -> str:
    return f"{moment.ToDatetime(UTC).astimezone():%Y-%m-%d %H:%M}" if moment.seconds else "-"


def clock_time(seconds: float) -> str:
    """Such as 0:00:07 or 120:05:00."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
