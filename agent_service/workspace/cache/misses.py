"""Why the cache is not used, or not filled."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from agent_service.interruptions import Interruption
from agent_service.workspace.changes import Changes, Kind
from workcell.errors import WorkcellError

MAX_NAMED_FILES = 3


@dataclass(frozen=True)
class Miss:
    reason: str
    message: str


class CacheMissError(Exception):
    def __init__(self, miss: Miss) -> None:
        super().__init__(miss.message)
        self.miss = miss


DISABLED = Miss("DISABLED", "The cache is turned off.")
NO_ENTRY = Miss("NO_ENTRY", "The cache has no entry for it.")
EXPIRED = Miss("EXPIRED", "The cached result is too old.")
SETTINGS_CHANGED = Miss(
    "SETTINGS_CHANGED",
    "The commands, image, variables, limits, hosts or secrets differ from the cached set-up's.",
)
LAYOUT_CHANGED = Miss(
    "FILES_CHANGED",
    "A file was added, deleted or emptied, or a mode, link or .gitignore has changed. The set-up "
    "may have looked for that.",
)
ANY_FILE_COUNTS = Miss(
    "FILES_CHANGED",
    "Files have changed, and the set-up may depend on any: it goes by sizes or times, or its reads "
    "could not be tracked.",
)
PATCHED = Miss("PATCHED", "The set-up runs on files that may hold the agent's work.")
CONTROL = Miss("PATCHED", "The set-up failed with the patch, so it is tried likewise without.")
PROCESSES_LEFT = Miss(
    "PROCESSES_RUNNING", "The set-up left processes running. Start servers with `services`."
)
SHARED_MEMORY = Miss("SHARED_MEMORY", "The set-up left files in /dev/shm, which can't be kept.")
TOO_LARGE = Miss("TOO_LARGE", "The result is larger than WORKCELL_SETUP_CACHE_BYTES.")
MISMATCH = Miss("UNUSABLE", "The cached workspace could not be made to match this one.")


def was_read(names: Collection[str]) -> Miss:
    shown = [name if name != ".git" else "git's history" for name in sorted(names)]
    more = len(shown) - MAX_NAMED_FILES
    listed = ", ".join(shown[:MAX_NAMED_FILES]) + f" and {more:,} more" * (more > 0)
    return Miss("FILES_CHANGED", f"The set-up depends on what has changed: {listed}.")


def for_patch(depends_on: Collection[str] | None, changes: Changes) -> Miss | None:
    """Why a result for the untouched files does not stand for the patched and committed ones."""
    if not changes.kinds:
        return None
    if changes.has_empty_side or set(changes.kinds.values()) != {Kind.EDITED}:
        return LAYOUT_CHANGED
    if depends_on is None:
        return ANY_FILE_COUNTS
    read = {".git", *changes.kinds}.intersection(depends_on)
    return was_read(read) if read else None


@contextmanager
def refusals_as_misses() -> Iterator[None]:
    """A task can do without the cache, so no refusal here may end it."""
    try:
        yield
    except Interruption:
        raise
    except WorkcellError as error:
        if error.reason == "CHECKPOINT_NOT_FOUND":
            raise CacheMissError(NO_ENTRY) from None
        if error.reason == PROCESSES_LEFT.reason:
            raise CacheMissError(PROCESSES_LEFT) from None
        raise CacheMissError(Miss(error.reason, error.message)) from None
