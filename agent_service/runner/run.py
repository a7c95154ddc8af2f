"""One worker's run of one task: the parts that the loop and the tools work with."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from agent_service.journal.conversation import Conversation
from agent_service.journal.inbox import Inbox
from agent_service.journal.journal import Journal
from agent_service.journal.state import State
from agent_service.runner.services import Services
from agent_service.workspace.provision import Provisioner
from agent_service.workspace.setup import Setup
from agent_service.workspace.workspace import Workspace
from workcell.agent import v1 as pb

if TYPE_CHECKING:
    from agent_service.tools.tool import Tool


@dataclass
class Run:
    services: Services
    request: pb.RunTaskRequest
    journal: Journal
    inbox: Inbox
    provisioner: Provisioner
    setup: Setup
    workspace: Workspace
    tools: dict[str, "Tool"]
    turns_under_way: int = 0
    """Parallel sub-agents ask the model at once, and each such turn counts against the budget."""

    @property
    def state(self) -> State:
        return self.journal.state

    def offered_to(self, conversation: Conversation) -> dict[str, "Tool"]:
        if not (sub_agent := conversation.sub_agent):
            return self.tools
        return {name: tool for name, tool in self.tools.items() if name in sub_agent.tools}
