"""A project's AGENTS.md and CLAUDE.md files: which apply, and how the model is shown them."""

import json
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterable

from agent_service.model.protocol import ToolCall
from agent_service.path_patterns import workspace_path
from agent_service.text import INSTRUCTIONS_TAG, without_instruction_tags
from agent_service.tools.builtin.reading import encoding_of
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._server.workdir import DEFAULT_WORKDIR
from workcell.sandbox import v1 as sandbox_pb

NAMES = ("AGENTS.md", "CLAUDE.md")
"""Of the files in one folder, the first that can be read counts."""
MAX_LINKS = 8
# These bound the search of one call for paths.
MAX_SCRIPT_CHARS = 8000
MAX_CHANGES_OF_FOLDER = 4
MAX_DEPTH = 16

_WORD = re.compile(r"""[^\s"'`;&|<>()=:,]+""")
_CHANGE_OF_FOLDER = re.compile(rf"""\b(?:cd|pushd) +["']?({_WORD.pattern})""")


def folders_entered(calls: Iterable[ToolCall], workdir: str = DEFAULT_WORKDIR) -> list[str]:
    """All that may be folders on the paths that the calls name, shallowest first."""
    folders = set()
    for call in calls:
        for path in _paths_of(call):
            names = workspace_path(path, workdir).split("/")[:MAX_DEPTH]
            if names[0] not in (".", ".."):
                folders |= {"/".join(names[:depth]) for depth in range(1, len(names) + 1)}
    return sorted(folders, key=lambda folder: (folder.count("/"), folder))


def _paths_of(call: ToolCall) -> set[str]:
    path, command, argv = map(call.arguments.get, ("path", "command", "argv"))
    script = " ".join(map(str, argv)) if isinstance(argv, list) else command
    script = script[:MAX_SCRIPT_CHARS] if isinstance(script, str) else ""
    starts = [""]
    for folder in _CHANGE_OF_FOLDER.findall(script)[:MAX_CHANGES_OF_FOLDER]:
        starts.append(posixpath.join(starts[-1], folder))
    paths = {posixpath.join(start, word) for start in starts for word in _WORD.findall(script)}
    return paths | ({path[:MAX_SCRIPT_CHARS]} if isinstance(path, str) else set())


async def read(
    sandbox: SandboxHandle, snapshot: str, path: str, may_read: Callable[[str], Awaitable[bool]]
) -> str:
    """Empty unless it is text, and every link on the way stays in the snapshot and may be read."""
    for _ in range(MAX_LINKS):
        if path.startswith(("/", "../")) or path == ".." or not await may_read(path):
            break
        entry = await sandbox.read_snapshot(snapshot, path)
        text = entry.data.decode(encoding_of(entry.data), errors="replace")
        if entry.kind == sandbox_pb.SNAPSHOT_ENTRY_KIND_FILE and "\0" not in text:
            return text.replace("\r\n", "\n").strip()
        if entry.kind != sandbox_pb.SNAPSHOT_ENTRY_KIND_SYMLINK:
            break
        path = posixpath.normpath(posixpath.join(posixpath.dirname(path), text))
    return ""


def shown(path: str, text: str, max_chars: int) -> str:
    """The text must be masked already, or the cut could leave half of a secret."""
    if len(text) > max_chars:
        kept = text[:max_chars]
        kept = kept.rpartition("\n")[0] or kept
        line = kept.count("\n") + 1
        text = (
            f"{kept}\n[The file is longer. If you need the rest, read it from about line {line}.]"
        )
    text = without_instruction_tags(text).strip()
    return f"<{INSTRUCTIONS_TAG} path={_quoted(path)}>\n{text}\n</{INSTRUCTIONS_TAG}>"


def withdrawn(path: str) -> str:
    return f"The instructions that you were given from {_quoted(path)} no longer apply."


def _quoted(path: str) -> str:
    return json.dumps(path, ensure_ascii=False).replace("<", "\\u003c").replace(">", "\\u003e")
