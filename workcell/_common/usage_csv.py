"""Usage as a CSV file in which text stays text, whichever spreadsheet opens it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable

from workcell.agent import v1 as pb

COLUMNS = (
    *("tenant", "day", "model"),
    *("tasks", "succeeded_tasks", "failed_tasks", "cancelled_tasks", "verified_tasks"),
    *("tokens", "prompt_tokens", "completion_tokens", "cached_tokens", "unpriced_tokens"),
    *("cost_usd", "sandbox_seconds"),
)
_DECIMALS = {"cost_usd": 6, "sandbox_seconds": 3}
# Where the locale's separator is not the comma, a spreadsheet starts a cell after one of these.
_FORMULA_INSIDE = re.compile(r"""(?<=[,;])(?=[\s"]*[=+\-@＝＋－＠])""")  # noqa: RUF001
# What a spreadsheet would turn into a date or a truth value, although it starts with a letter.
_VALUE = re.compile(
    r"true|false|(jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec)[a-z]*[\W\d]+", re.I
)


def usage_csv(rows: Iterable[pb.UsageRow]) -> str:
    """With a header, and with CRLF as RFC 4180 has it. Store it as UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows([_cell(row, column) for column in COLUMNS] for row in rows)
    return text.getvalue()


def _cell(row: pb.UsageRow, column: str) -> str:
    value = getattr(row, column)
    if column in _DECIMALS:
        return f"{value:.{_DECIMALS[column]}f}"
    return _as_text(value) if column in ("tenant", "model") else str(value)


def _as_text(value: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a formula or a number."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in value)
    shown = _FORMULA_INSIDE.sub("'", shown)
    is_word = unicodedata.normalize("NFKC", shown)[:1].isalpha() and not _VALUE.fullmatch(shown)
    return shown if is_word or not shown else f"'{shown}"
