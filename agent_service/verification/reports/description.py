"""How the comparison of a check's tests reads to the model."""

from collections.abc import Sequence

from agent_service.verification.reports.comparison import MAX_LISTED
from workcell.agent import v1 as pb

MAX_CHARS_IN_A_LIST = 2500


def describe(changes: pb.TestChanges) -> str:
    lists = [
        ("Failing now, and not before", changes.broken),
        ("Ran before, and now missing or skipped, which fails the check", changes.missing),
        ("Failed before your change too", changes.still_failing),
        ("Fixed", changes.fixed),
    ]
    count = changes.passed_count
    passing = "1 test passes." if count == 1 else f"{count:,} tests pass."
    parts = [changes.problem, *(_list(title, names) for title, names in lists if names), passing]
    return "\n".join(filter(None, parts))


def _list(title: str, names: Sequence[str]) -> str:
    or_more = " or more" if len(names) >= MAX_LISTED else ""
    lines, room = [f"{title} ({len(names)}{or_more}):"], MAX_CHARS_IN_A_LIST
    for shown, name in enumerate(names):
        room -= len(line := f"  {name}") + 1
        if room < 0:
            lines.append(f"  and {len(names) - shown}{or_more} others")
            break
        lines.append(line)
    return "\n".join(lines)
