"""The metrics that both services have, in prometheus_client's default registry."""

from prometheus_client import Counter

MAX_LABEL_VALUES = 100
MAX_LABEL_CHARS = 100
OTHER = "other"

CALLS = Counter("workcell_calls", "Calls that ended, by any front end.", ["method", "code"])
LIMIT_HITS = Counter("workcell_limit_hits", "Calls and tasks that a limit stopped.", ["limit"])


class BoundedLabel:
    """For a label whose values come from outside: after the first few, all are `other`."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, value: str) -> str:
        if len(self._seen) < MAX_LABEL_VALUES and len(value) <= MAX_LABEL_CHARS:
            self._seen.add(value)
        return value if value in self._seen else OTHER


# A sandbox's guest names some of the reasons.
reason_label = BoundedLabel()
