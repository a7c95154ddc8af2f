"""All that the agent service keeps."""

from agent_service.settings import AgentSettings
from agent_service.store.accounts import Accounts
from agent_service.store.artifacts import Artifacts
from agent_service.store.console_sessions import ConsoleSessions
from agent_service.store.continuations import Continuations
from agent_service.store.database import Database
from agent_service.store.deletion import TaskDeletion
from agent_service.store.events import Events
from agent_service.store.inboxes import Inboxes
from agent_service.store.leases import SandboxLeases
from agent_service.store.memories import Memories
from agent_service.store.model_choice import StoredModelChoice
from agent_service.store.notes import Notes
from agent_service.store.outbox import Outbox
from agent_service.store.replicas import Replicas
from agent_service.store.replies import Replies
from agent_service.store.sidecars import Sidecars
from agent_service.store.task_lists import TaskLists
from agent_service.store.tasks import Tasks
from agent_service.store.tokens import Tokens
from agent_service.store.usage import UsageLedger
from agent_service.store.vault import Vault


class Store:
    def __init__(
        self, database: Database, vault: Vault, settings: AgentSettings | None = None
    ) -> None:
        settings = settings or AgentSettings()
        self.database = database
        self.vault = vault
        self.tokens = Tokens(database)
        self.console_sessions = ConsoleSessions(database)
        self.accounts = Accounts(database, settings.limits_of)
        self.outbox = Outbox(database, settings.published_kinds())
        self.artifacts = Artifacts(database, vault, self.accounts)
        continuations = Continuations(database, self.artifacts)
        self.tasks = Tasks(database, vault, self.accounts, self.outbox, continuations)
        self.deletion = TaskDeletion(database, self.artifacts, continuations)
        self.task_lists = TaskLists(database)
        self.usage = UsageLedger(database)
        self.events = Events(database, self.accounts, self.usage, self.outbox, self.artifacts)
        self.inboxes = Inboxes(database, self.accounts)
        self.leases = SandboxLeases(database)
        self.sidecars = Sidecars(database)
        self.replicas = Replicas(database)
        self.replies = Replies(database)
        self.model_choice = StoredModelChoice(database, settings)
        self.notes = Notes(database, self.accounts)
        self.memories = Memories(database, self.accounts)
