"""What the journal keeps beside an event: all that recovery needs, and that callers never see.

This is a stored format. Fields may be added, with a default; none may change its meaning.
"""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from agent_service.journal.test_report import TestReport
from agent_service.model.protocol import ToolSpec

Json = dict[str, Any]
Topic = Literal[
    "letter",
    "loss",
    "repetition",
    "truncation",
    "schema",
    "size",
    "secret",
    "conflict",
    "checks",
    "tests",
    "plans",
]
"""What a message to the agent is about. A caller's own message is stored as `letter`."""
FROM_CALLER: Topic = "letter"


class Section(NamedTuple):
    """Where one file's patch against the untouched workspace is stored."""

    artifact_id: str
    """Empty if the patch was too large to store."""
    start: int
    end: int
    added: bool


Files = dict[str, Section]
"""By percent-encoded path, since a file's name is any bytes."""


class AttachedSandbox(BaseModel):
    """The sandbox that the task's tools run in."""

    id: str
    address: str
    base: str
    """Its snapshot of the untouched workspace."""
    snapshot: str
    """Its snapshot that the stored changes lead to."""
    inherited: bool = False
    """The task that this one continues left it, and it is yet to be taken over."""
    patched_setup: bool = False
    """Its setup ran on the agent's changes, and so must that of any sandbox that replaces it."""


class ForkSource(BaseModel):
    """The checkpoint that branches start from. `AttachedSandbox` explains the other fields."""

    checkpoint_id: str
    base: str
    snapshot: str
    patched_setup: bool
    is_untouched: bool
    """If so, a branch's changes apply to it, and it can also replace a sandbox that was lost."""


class SetupRecord(BaseModel):
    """What the setup did on the untouched workspace."""

    reads: list[str] | None = None
    """None if it may have read any file."""
    written: list[str] = []
    """A folder that it made stands for all in it, and ends with a slash."""
    hosts: list[str] = []
    killed_processes: bool = False
    """Whether it left any running, which were killed because of its secrets."""


class CachedSetup(BaseModel):
    """An entry of the setup cache that serves for the task's untouched workspace."""

    checkpoint_id: str
    base: str
    """The snapshot of that workspace."""
    updated_content: str = ""
    """Set if the entry has other files, which its setup did not read: the digest to arrive at."""


class Detection(BaseModel):
    """Of the choice for the untouched workspace. Its commands may hold a secret, so each sandbox
    works them out again."""

    programs: dict[str, str] = {}
    """What the image has without the toolchains, with the version where it is known."""
    toolchains: list[str] = []
    command_count: int = 0


class Judgement(BaseModel):
    """How a patch bears on the checks."""

    changed_tests: list[str] = []
    changed_programs: list[list[str]] = []
    """For each check."""
    repeated: list[int] = []
    """The indexes of the checks that must also pass with the original tests."""
    was_contained: bool = False
    """Whether the setup ran on the patch, and so without its secrets."""


class CommandSummary(BaseModel):
    """How a tool's command ended."""

    line: str
    """Only its start, if it is long."""
    passed: bool
    is_silent: bool


class PastResult(BaseModel):
    output: str
    artifact_id: str
    sandbox_id: str = ""
    """The task's sandbox at that time, if it had one."""


class ContextEntry(BaseModel):
    """Something that an agent was told about the project."""

    text: str
    digest: str
    """Of what the text was made from. Empty if that is gone, and the text says so."""


Context = dict[str, ContextEntry]
"""By the path of a file of instructions. The facts about the workspace have an empty one."""


class PlannedCommit(BaseModel):
    """With the request and the files, all that it takes to make the same commit again."""

    key: str
    id: str
    time: int
    parents: list[str]
    """Empty if the branch had this commit already."""


class PreviousBase(BaseModel):
    """The workspace that a continuation leaves, and the changes to bring along from it."""

    artifact_id: str
    commit: str
    files: Files
    reached_hosts: list[str]
    """By its setup."""
    keeps_branch: bool = False
    """Whether the continuation publishes to the same branch."""


class Rebase(BaseModel):
    """What a continuation starts from on its new workspace. `InitialState` explains the fields."""

    files: Files
    included_commits: list[str]
    base_is_patched: bool
    trusted_hosts: list[str]


class InitialState(BaseModel):
    """What a task starts from. A continuation has its own copy, so it outlives its parent."""

    system: str = ""
    tools: list[ToolSpec] = []
    goal: str = ""
    messages: list[Json] = []
    context: Context = {}
    """What `messages` already say about the project."""
    workspace_artifact_id: str = ""
    base_commit: str = ""
    included_commits: list[str] = []
    """Commits beside the base whose work `files` has, so that a push may go on top of one."""
    pushed_commits: list[str] = []
    """Those that the conversation has made, on any branch."""
    previous_base: PreviousBase | None = None
    """Set until its changes have been merged into the workspace."""
    written: dict[str, bool] = {}
    """Each path that an earlier task has ever changed, and whether it added the file."""
    is_rewound: bool = False
    """If so, the agent may have written more than that, in the turns that were left behind."""
    base_is_patched: bool = False
    """The workspace may hold the agent's work, so its setup is always contained."""
    trusted_hosts: list[str] = []
    """What `*` then stands for: the hosts of the last workspace that was free of that work."""
    may_have_conflicts: bool = False
    files: Files = {}
    withheld: list[str] = []
    """Those of `files` that the earlier task's patch left out."""
    sandbox: AttachedSandbox | None = None
    loss: str = ""
    baseline: list[Json] = []
    untouched_reports: dict[str, TestReport | None] = {}
    setup_record: SetupRecord | None = None
    detection: Detection | None = None
    patched_setup: bool = False
    results: dict[str, PastResult] = {}
    output_artifact_ids: list[str] = []
    plan: Json = {}
    plan_approved: bool = False
    trace: dict[str, str] = {}
    """The headers that name the span in which the task was asked for."""


class SubAgent(BaseModel):
    depth: int
    read_only: bool
    model: str
    tools: list[str]


class EventMetadata(BaseModel):
    elapsed: float = 0
    """The task's running time so far, in seconds."""
    key: str = ""
    """An event with a key is written once, however often its step is repeated."""
    origin: InitialState | None = None
    message: Json | None = None
    """The model's message, or a tool's if it has images."""
    truncated: bool = False
    topic: Topic | None = None
    sub_agent: SubAgent | None = None
    changed_paths: list[str] | None = None
    """Set if a call may have changed files. Empty if it could be any of them."""
    sandbox: AttachedSandbox | None = None
    sections: dict[str, Section | None] = {}
    """None for a file that is back to its untouched state."""
    through: int = 0
    """The event up to which `sections` covers the changes."""
    artifact_id: str = ""
    pinned: str = ""
    trial: str = ""
    """Which run of the checks a `check` or `setup` event belongs to."""
    with_originals: bool = False
    judgement: Judgement | None = None
    untouched_reports: dict[str, TestReport | None] = {}
    """What a check's test runners reported on the untouched workspace, by the check's id."""
    setup_record: SetupRecord | None = None
    cached_setup: CachedSetup | None = None
    detection: Detection | None = None
    briefing: str = ""
    """More of the task's first message, which is known only once there is a sandbox. For a new
    attempt or a branch, what it is told as it starts."""
    tier: int = 0
    """A new attempt's place in `model.escalation`."""
    plans: list[str] = []
    fork_source: ForkSource | None = None
    context_digest: str = ""
    gave_up: str = ""
    rebase: Rebase | None = None
    planned_commit: PlannedCommit | None = None
    command: CommandSummary | None = None
    stored_bytes: int = Field(default=0, exclude=True)
    """The size of the event with its metadata. It is noted as they are written or read."""
