"""Tells an agent about its project: a few facts, and the instructions of the folders it enters.

All is read from the untouched workspace, so nothing that the agent writes can instruct it. Each
step compares that with what the conversation already has, so starting, recovering and continuing
are the same, and nothing is said twice.
"""

import asyncio
import hashlib
import posixpath
from dataclasses import dataclass, field
from itertools import islice

from agent_service.interruptions import Interruption
from agent_service.journal.conversation import Conversation
from agent_service.journal.metadata import EventMetadata
from agent_service.model.protocol import AssistantMessage
from agent_service.runner import facts, instructions
from agent_service.runner.model_turn import model_request
from agent_service.runner.run import Run
from agent_service.text import without_instruction_tags
from agent_service.tools.builtin.reading import list_dir, read_file
from agent_service.tools.permissions.policy import ALLOW
from agent_service.tools.tool import Tool
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.sandbox_connection import SandboxLostError
from agent_service.workspace.workspace import Prepared
from workcell._server.logs import log
from workcell._server.offloading import offload, offload_if_long
from workcell._server.workdir import workdir_of
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError

FACTS = ""
MAX_TOTAL_CHARS = 64_000
MAX_FILES = 50
# No summary may replace the context, so it gets only about a sixth of a small window.
CHARS_PER_WINDOW_TOKEN = 0.6
# More than one, as a turn may have ended with no sandbox to read from.
RECENT_TURNS = 3
# For each turn, in a workspace that is too large to list.
MAX_UNLISTED_FOLDERS = 16


@dataclass(frozen=True)
class _Tree:
    instructed_folders: set[str]
    is_whole: bool
    """If not, it lacks the deepest folders."""

    def may_instruct(self, folder: str) -> bool:
        return folder in self.instructed_folders or not self.is_whole


@dataclass
class ProjectContext:
    """One agent's. It never starts a sandbox: without one, it waits for a later turn."""

    run: Run
    conversation: Conversation
    _tree: _Tree | None = None
    _visited: set[str] = field(default_factory=set)

    async def update(self) -> None:
        sandbox, attached = self.run.workspace.current(), self.run.state.sandbox
        if sandbox and attached:
            await self._update(sandbox, attached.base)

    async def update_from(self, prepared: Prepared) -> None:
        await self._update(prepared.sandbox, prepared.base)

    async def _update(self, sandbox: SandboxHandle, base: str) -> None:
        run = self.run
        if not (run.state.workspace_artifact_id or run.request.sandbox.ByteSize()):
            return
        try:
            tree = self._tree = self._tree or await self._begin(sandbox, base)
            # Those that it knows were visited before a restart, or in an earlier task.
            known = map(posixpath.dirname, self.conversation.context)
            for folder in dict.fromkeys(["", *known, *await self._entered(tree)]):
                if folder not in self._visited:
                    await self._visit(sandbox, base, folder, tree)
        except Interruption:
            raise
        except (SandboxLostError, WorkcellError) as error:  # The agent's next call deals with it.
            log.info("project_context_not_read", cause=type(error).__name__)

    async def _begin(self, sandbox: SandboxHandle, base: str) -> _Tree:
        listing = await sandbox.read_snapshot(base, ".")
        paths = set(listing.data.decode(errors="replace").split("\0")) - {""}
        # A task under way keeps its facts, which would by now describe the agent's own work.
        if paths and not (self.run.state.spending.steps and FACTS in self.conversation.context):
            await self._add_facts(sandbox, paths)
        files = (path for path in paths if path.endswith(instructions.NAMES))
        return _Tree(set(map(posixpath.dirname, files)), len(listing.data) == listing.size_bytes)

    async def _add_facts(self, sandbox: SandboxHandle, paths: set[str]) -> None:
        journal, may_list = self.run.journal, await offload(self._permits, list_dir, ".")
        top, programs = await asyncio.gather(
            offload(facts.top_of_tree, paths if may_list else (), self._may_show, journal.masker),
            facts.programs(sandbox, paths, f"{journal.claim.task_id}-facts", journal.masker),
        )
        if lines := list(filter(None, [top, *programs])):
            text = "\n".join(["About the project, before any change of yours:", *lines])
            if self._is_new(FACTS, text):
                await self._add(FACTS, without_instruction_tags(text), _digest(text))

    async def _entered(self, tree: _Tree) -> list[str]:
        """The new folders of the latest calls that have instructions, or may have."""
        waiting = tree.instructed_folders - self._visited - {""}
        turns = (m for m in reversed(self.conversation.messages) if isinstance(m, AssistantMessage))
        calls = [call for turn in islice(turns, RECENT_TURNS) for call in turn.calls]

        def find() -> list[str]:
            entered = instructions.folders_entered(calls, workdir_of(self.run.request.sandbox))
            new = [each for each in entered if each not in self._visited]
            unlisted = [] if tree.is_whole else [each for each in new if each not in waiting]
            return [*(each for each in new if each in waiting), *unlisted[:MAX_UNLISTED_FOLDERS]]

        return await offload(find) if calls and (waiting or not tree.is_whole) else []

    async def _visit(self, sandbox: SandboxHandle, base: str, folder: str, tree: _Tree) -> None:
        context, path, text = self.conversation.context, "", ""
        candidates = [posixpath.join(folder, name) for name in instructions.NAMES]
        for path in candidates if tree.may_instruct(folder) else ():
            if text := await instructions.read(sandbox, base, path, self._may_read):
                break
        # A continuation may have another base, or other rules.
        for old in candidates:
            if old in context and not (text and old == path):
                await self._add(old, instructions.withdrawn(old), "")
        text = await offload_if_long(self.run.journal.masker.text, text)
        if text and self._is_new(path, text) and len(context.keys() - {FACTS, path}) < MAX_FILES:
            room = await self._room(path)
            await self._add(path, instructions.shown(path, text, room), _digest(text))
        self._visited.add(folder)

    async def _room(self, path: str) -> int:
        """One file may take half, so that the top one leaves room for the deeper ones."""
        run, conversation = self.run, self.conversation
        request = model_request(run.request, model=conversation.model(run.request))
        tokens = await run.services.models.input_limit(request)
        total = min(MAX_TOTAL_CHARS, int(tokens * CHARS_PER_WINDOW_TOKEN))
        used = sum(len(entry.text) for key, entry in conversation.context.items() if key != path)
        return max(0, min(total // 2, total - used))

    def _is_new(self, path: str, source: str) -> bool:
        known = self.conversation.context.get(path)
        return not known or known.digest != _digest(source)

    async def _add(self, path: str, text: str, digest: str) -> None:
        added = pb.ContextAdded(path=path, text=text)
        event = pb.Event(context_added=added, parent_call_id=self.conversation.id)
        await self.run.journal.append(event, EventMetadata(context_digest=digest))

    def _permits(self, tool: Tool, path: str) -> bool:
        return self.run.policy.decide(self.conversation, tool, {"path": path}).action == ALLOW

    def _may_show(self, name: str) -> bool:
        return self._permits(list_dir, name)

    async def _may_read(self, path: str) -> bool:
        return await offload(self._permits, read_file, path)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
