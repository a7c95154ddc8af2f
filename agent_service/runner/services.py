"""What every task and every call shares. `main` wires it by hand."""

from dataclasses import dataclass

from agent_service.journal.hub import Hub
from agent_service.memory.recall import Memory
from agent_service.model.stack import Models
from agent_service.prompts import Prompts
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.tools.catalog import ToolCatalog
from agent_service.workspace.provision import Cleaner
from agent_service.workspace.sandbox_services import SandboxClients
from workcell._server.masking import Masker
from workcell.agent import v1 as pb


@dataclass(frozen=True)
class Services:
    settings: AgentSettings
    store: Store
    hub: Hub
    models: Models
    prompts: Prompts
    sandboxes: SandboxClients
    janitor: Cleaner
    catalog: ToolCatalog
    memory: Memory
    operator_rules: list[pb.PermissionRule]
    masker: Masker
