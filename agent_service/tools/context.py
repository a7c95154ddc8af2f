"""What a tool can reach during one call. Its other needs are given when the catalog is built."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from agent_service.journal.conversation import CallState, Conversation
from agent_service.journal.inbox import Inbox
from agent_service.journal.metadata import EventMetadata, Json, PastResult
from agent_service.model.protocol import Usage
from agent_service.tools.permissions.policy import ALLOW, Policy
from agent_service.tools.tool import Tool, ToolError
from agent_service.workspace.commands import CommandResult, Producer, gather_output, run_command
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.sandbox_connection import SandboxLostError
from agent_service.workspace.workspace import Operation, Workspace
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

T = TypeVar("T")
Delegate = Callable[[CallState, str, bool, bool], Awaitable[str]]

MAX_READ_TRIES = 2
LOST_IN_CALL = (
    "The sandbox was lost during this call, so its outcome is unknown, and it was not repeated. "
    "The workspace will be as it was before the call. Run it again if that is safe."
)


@dataclass
class ToolContext:
    _call: CallState
    _conversation: Conversation
    _workspace: Workspace
    _inbox: Inbox
    _policy: Policy
    _delegate: Delegate

    def __post_init__(self) -> None:
        self._journal = self._workspace.journal
        self.request = self._workspace.request
        self.claim = self._journal.claim
        self.masker = self._journal.masker
        self.key = f"{self.claim.task_id}-{self._call.id}"
        """Unique to this call, and the same after a crash."""
        self.model = self._conversation.model(self.request)
        """The calling agent's. Empty for the service's default."""
        self.changed_paths: list[str] | None = None
        """Set once the call may have changed files. Empty if it could be any of them."""
        self.spent: Usage | None = None
        """A tool sets what the call itself cost, whether or not it succeeds."""

    @property
    def is_read_only(self) -> bool:
        return self._policy.is_read_only(self._conversation)

    def permits(self, tool: Tool, arguments: Json) -> bool:
        return self._policy.decide(self._conversation, tool, arguments).action == ALLOW

    async def read(self, operation: Operation[T]) -> T:
        """Reads from the sandbox, or from a rebuilt one if that is gone."""
        for _ in range(MAX_READ_TRIES):
            with suppress(SandboxLostError):
                return await self._workspace.use(operation)
        raise ToolError("The sandbox was lost during this call. Try again.")

    async def change(self, operation: Operation[T], path: str = "") -> T:
        """Changes the sandbox, at most once. Give `path` if that is the only file it touches."""
        if self._call.released_at < self._journal.state.sandbox_lost_at:
            raise ToolError(LOST_IN_CALL)
        try:
            result = await self._workspace.use(operation)
        except SandboxLostError:
            raise ToolError(LOST_IN_CALL) from None
        self.changed_paths = [path] if path else []
        return result

    async def exec(self, sandbox: SandboxHandle, request: sandbox_pb.ExecRequest) -> CommandResult:
        """Runs this call's one command, and streams its output to the caller."""
        request.exec_id = self.key
        agent = self._conversation.id
        return await run_command(self._journal, sandbox, request, self._call.id, agent)

    async def gather_output(self, produce: Producer) -> CommandResult:
        """As `exec`, for output that is not a command's."""
        return await gather_output(self._journal, produce, self._call.id, self._conversation.id)

    async def set_up_again(self, *, update_locks: bool) -> None:
        """Replaces the sandbox, once, with one whose setup has run on the agent's changes."""
        if self.key not in self._journal.state.keys:
            await self._workspace.set_up_again(self._call.id, self.key, update_locks=update_locks)
        self.changed_paths = []

    async def ask(
        self, kind: pb.InputKind.ValueType, describe: Callable[[], Awaitable[pb.InputNeeded]]
    ) -> pb.AnswerToolCallRequest:
        """Gives the caller's answer. Until there is one, it raises, and the call is run again."""
        return await self._inbox.ask(self._conversation.id, self._call, kind, describe)

    async def emit(self, event: pb.Event) -> None:
        """Stores this call's one event, however often the call is repeated."""
        event.parent_call_id = self._conversation.id
        await self._journal.append(event, EventMetadata(key=self.key))

    async def run_sub_agent(self, goal: str, *, read_only: bool, cheaper: bool) -> str:
        return await self._delegate(self._call, goal, read_only or self.is_read_only, cheaper)

    def last_result(self, tool_name: str) -> PastResult | None:
        """That tool's latest success in this conversation."""
        return self._journal.state.results.get(tool_name)

    def stored_output(self, artifact_id: str) -> AsyncGenerator[bytes, None] | None:
        """None unless the artifact is the output of one of this conversation's calls."""
        is_output = artifact_id in self._journal.state.output_artifact_ids
        return self._journal.read_artifact(artifact_id) if is_output else None
