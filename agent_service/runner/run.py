"""What the runner works with: the services that all tasks share, and the parts of one run."""

from dataclasses import dataclass

from agent_service.journal.conversation import Conversation
from agent_service.journal.hub import Hub
from agent_service.journal.inbox import Inbox
from agent_service.journal.journal import Journal
from agent_service.journal.state import State
from agent_service.memory.recall import Memory
from agent_service.model.stack import Models
from agent_service.prompts import Prompts
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.tools.catalog import ToolCatalog
from agent_service.tools.permissions.policy import Policy
from agent_service.tools.tool import Tool
from agent_service.workspace.cache.setup_cache import SharedCache
from agent_service.workspace.provision import Cleaner
from agent_service.workspace.publishing import Publisher
from agent_service.workspace.sandbox_services import SandboxClients
from agent_service.workspace.workspace import Workspace
from workcell._server.masking import Masker
from workcell.agent import v1 as pb


@dataclass(frozen=True)
class Services:
    """`main` wires these by hand."""

    settings: AgentSettings
    store: Store
    hub: Hub
    models: Models
    prompts: Prompts
    sandboxes: SandboxClients
    janitor: Cleaner
    setup_cache: SharedCache
    catalog: ToolCatalog
    memory: Memory
    operator_rules: list[pb.PermissionRule]
    masker: Masker


@dataclass
class Run:
    """One worker's run of one task."""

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

    @property
    def publisher(self) -> Publisher:
        return Publisher(self.journal, self.workspace.provisioner, self.request)

    def offered_to(self, conversation: Conversation) -> dict[str, Tool]:
        if not (sub_agent := conversation.sub_agent):
            return self.tools
        return {name: tool for name, tool in self.tools.items() if name in sub_agent.tools}
