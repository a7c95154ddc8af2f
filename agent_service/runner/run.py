"""One worker's run of one task: the parts that its loop works with."""

from dataclasses import dataclass

from agent_service.journal.conversation import Conversation
from agent_service.journal.inbox import Inbox
from agent_service.journal.journal import Journal
from agent_service.journal.state import State
from agent_service.runner.services import Services
from agent_service.tools.permissions.policy import Policy
from agent_service.tools.tool import Tool
from agent_service.workspace.workspace import Workspace
from workcell.agent import v1 as pb


@dataclass
class Run:
    services: Services
    request: pb.RunTaskRequest
    journal: Journal
    inbox: Inbox
    workspace: Workspace
    policy: Policy
    tools: dict[str, Tool]
    turns_under_way: int = 0
    """Parallel sub-agents ask the model at once, and each such turn counts against the budget."""

    @property
    def state(self) -> State:
        return self.journal.state

    def offered_to(self, conversation: Conversation) -> dict[str, Tool]:
        if not (sub_agent := conversation.sub_agent):
            return self.tools
        return {name: tool for name, tool in self.tools.items() if name in sub_agent.tools}
