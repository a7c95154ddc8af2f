"""How a merge's conflicts show in the workspace, and whether any are left."""

import re
from urllib.parse import unquote

from agent_service.journal.journal import Journal
from agent_service.journal.metadata import Files
from agent_service.workspace.patches import read_patch

OURS, THEIRS = "your-changes", "new-workspace"
SUFFIX = ".workcell-conflict"
"""Names a file that stands for a conflict with no place for markers, as in a binary file."""
ADVICE = (
    f"Resolve each conflict, and remove its markers, from `<<<<<<< {OURS}` to `>>>>>>> {THEIRS}`. "
    f"A file whose name ends in {SUFFIX} has the new workspace's version of a file that could not "
    "be merged, and is empty if that has none. Decide what to keep, and delete it."
)

_MARKER = re.compile(rf"\n\+(<{{7}} {OURS}|\|{{7}} [0-9a-f]{{7}}|>{{7}} {THEIRS})".encode())
_OVERLAP_BYTES = 64


async def unresolved(journal: Journal, files: Files) -> list[str]:
    """Looks at every changed file, since the agent may have moved a conflict."""
    return [
        unquote(path)
        for path, section in sorted(files.items())
        if path.endswith(SUFFIX) or await _has_marker(journal, {path: section})
    ]


async def _has_marker(journal: Journal, file: Files) -> bool:
    found, rest = False, b""
    async for piece in read_patch(journal, file):
        found = found or bool(_MARKER.search(rest + piece))
        rest = piece[-_OVERLAP_BYTES:]
    return found
