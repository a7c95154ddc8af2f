"""What every task and every call shares. `main` wires it by hand."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from agent_service.memory.recall import Memory
from agent_service.model.stack import Models
from agent_service.prompts import Prompts
from agent_service.sandboxes import Sandboxes
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.tasks.hub import Hub
from agent_service.tasks.janitor import Janitor
from workcell.agent import v1 as pb
from workcell.masking import Masker

if TYPE_CHECKING:
    from agent_service.tools.catalog import Catalog


@dataclass(frozen=True)
class Services:
    settings: AgentSettings
    store: Store
    hub: Hub
    models: Models
    prompts: Prompts
    sandboxes: Sandboxes
    janitor: Janitor
    catalog: "Catalog"
    memory: Memory
    operator_rules: list[pb.PermissionRule]
    masker: Masker
