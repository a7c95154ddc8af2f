"""What the runner works with: the services that all tasks share, and the parts of one run."""

import time
from dataclasses import dataclass, field
from typing import Self

from agent_service.interruptions import Waiting
from agent_service.journal.conversation import Conversation
from agent_service.journal.hub import Hub
from agent_service.journal.inbox import Inbox
from agent_service.journal.journal import Journal
from agent_service.journal.state import State
from agent_service.journal.waiting import WaitingTasks
from agent_service.memory.recall import Memory
from agent_service.model.stack import Models
from agent_service.prompts import Prompts
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.tools.catalog import ToolCatalog
from agent_service.tools.permissions.policy import Policy
from agent_service.tools.tool import Tool
from agent_service.workspace.cache.setup_cache import SharedCache
from agent_service.workspace.provision import Cleaner, Provisioner
from agent_service.workspace.publishing import Publisher
from agent_service.workspace.sandbox_services import SandboxClients
from agent_service.workspace.workspace import Workspace
from workcell._server.masking import Masker
from workcell.agent import v1 as pb

KEEP_ALIVE_MARGIN_SECONDS = 600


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
    waiting: WaitingTasks = field(default_factory=WaitingTasks)


@dataclass
class Run:
    """One worker's run of one task, or of one of its branches."""

    services: Services
    request: pb.RunTaskRequest
    journal: Journal
    inbox: Inbox
    workspace: Workspace
    policy: Policy
    tools: dict[str, Tool]
    _branches: dict[int, "Run"] = field(default_factory=dict)

    @classmethod
    def over(
        cls,
        journal: Journal,
        services: Services,
        request: pb.RunTaskRequest,
        inbox: Inbox,
        tools: dict[str, Tool],
    ) -> Self:
        provisioner = Provisioner(journal, request, services.sandboxes, services.janitor)
        leases, cache = services.store.leases, services.setup_cache
        workspace = Workspace(journal, request, provisioner, leases, cache)
        policy = Policy(request, services.operator_rules, journal.state)
        return cls(services, request, journal, inbox, workspace, policy, tools)

    @property
    def state(self) -> State:
        return self.journal.state

    @property
    def publisher(self) -> Publisher:
        return Publisher(self.journal, self.workspace.provisioner, self.request)

    def branch(self, number: int) -> "Run":
        if number not in self._branches:
            journal = self.journal.of_branch(number)
            inbox = self.inbox.of_branch(journal)
            self._branches[number] = self.over(
                journal, self.services, self.request, inbox, self.tools
            )
        return self._branches[number]

    async def check_budget(self) -> None:
        """The task's comes last, so that no other branch can take its last step meanwhile."""
        await self.services.store.accounts.check(self.journal.claim.tenant)
        self.state.spending.check(self.request)

    async def prepare_to_wait(self, wait: Waiting) -> None:
        await self.workspace.save_if_possible()
        await self.workspace.keep_alive(wait.expires - time.time() + KEEP_ALIVE_MARGIN_SECONDS)

    async def close(self) -> None:
        """Stops what it has going on in the background."""
        self.workspace.provisioner.stop()
        await self.close_branches()
        await self.workspace.stop_saving()

    async def close_branches(self) -> None:
        while self._branches:
            await self._branches.popitem()[1].close()

    def offered_to(self, conversation: Conversation) -> dict[str, Tool]:
        if not (sub_agent := conversation.sub_agent):
            return self.tools
        return {name: tool for name, tool in self.tools.items() if name in sub_agent.tools}
