"""Starts a task from another's messages and files, at its end or at any earlier event."""

import asyncio
from typing import Any

from google.protobuf.json_format import MessageToDict
from sqlalchemy import Row

from agent_service.journal.metadata import InitialState, PreviousBase
from agent_service.journal.state import BASELINE, State, replay
from agent_service.model.protocol import ToolMessage
from agent_service.model.stored import encode
from agent_service.request_rules import require
from agent_service.store import Store
from agent_service.workspace.patches import withheld
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError

_NEVER_INHERITED = (
    *("request_id", "goal", "context", "images", "labels"),
    *("continue_task_id", "at_sequence", "secrets"),
)
_MERGED_BY_FIELD = ("model", "budget", "publish")
_ENVIRONMENT = ("sandbox", "setup", "detect_setup", "services")
_ENDINGS = ("finished", "branch_ended")
SAVE_WAITS_SECONDS = (0.1, 0.4, 1, 2)
MAX_INCLUDED_COMMITS = 200


def brings_base(child: pb.RunTaskRequest) -> bool:
    """A credential alone only replaces the inherited one."""
    workspace = child.workspace
    return bool(workspace.files or workspace.artifact_id or workspace.git.url or workspace.git.ref)


def inherit(parent: pb.RunTaskRequest, child: pb.RunTaskRequest) -> pb.RunTaskRequest:
    git = child.workspace.git
    require(
        git.url or not git.ByteSize() or parent.workspace.HasField("git"),
        "The continued task has no git workspace, so give git.url too.",
    )
    merged = pb.RunTaskRequest()
    merged.CopyFrom(parent)
    given = [field.name for field, _ in child.ListFields()]
    for name in {*_NEVER_INHERITED, *given}.difference(_MERGED_BY_FIELD, ["workspace"]):
        merged.ClearField(name)  # type: ignore[arg-type]
    if child.no_default_tools:
        merged.ClearField("tools")
    if brings_base(child):
        _leave_base(merged, child.workspace)
    if merged.HasField("publish"):
        merged.publish.ClearField("message")  # like the goal, it is about one task
    if child.model.primary or child.model.escalation:  # either takes the place of both
        merged.model.ClearField("primary")
        merged.model.ClearField("escalation")
    merged.MergeFrom(child)
    if child.HasField("publish") and not child.publish.ByteSize():
        merged.ClearField("publish")
    # The files and messages may still hold the parent's secrets, even those that were replaced.
    merged.secrets[:] = sorted({*child.secrets, *parent.secrets, *parent.setup_secrets.values()})
    return merged


def _leave_base(inherited: pb.RunTaskRequest, new: pb.Workspace) -> None:
    """Only the same repository keeps its credential and options."""
    old = inherited.workspace
    if old.HasField("git") and new.HasField("git") and new.git.url in ("", old.git.url):
        old.git.ClearField("ref")
    else:
        inherited.ClearField("workspace")


async def initial_state_after(
    store: Store,
    task: Row[Any],
    parent: pb.RunTaskRequest,
    request: pb.RunTaskRequest,
    *,
    has_new_base: bool,
) -> InitialState:
    rewound = request.HasField("at_sequence")
    if not rewound and not task.finished_at:
        raise FailedPreconditionError(
            "TASK_NOT_FINISHED",
            "The task has not finished. Steer it with SendMessage, or fork it with at_sequence.",
        )
    last = request.at_sequence if rewound else task.last_sequence
    require(
        1 <= last <= task.last_sequence,
        f"at_sequence must be from 1 to {task.last_sequence}, the task's last event.",
    )
    state = await _state_at(store, task.id, last)
    for wait in SAVE_WAITS_SECONDS:
        if state.unsaved and not task.finished_at:  # its worker may be storing that step just now
            await asyncio.sleep(wait)
            state = await _state_at(store, task.id, last)
    conversation = state.main
    for call in list(conversation.calls):
        if not call.result:
            result = ToolMessage(call.request.id, "Error: this call was not carried out.")
            conversation.add_result(call, result, "")

    same_sandbox = all(getattr(parent, name) == getattr(request, name) for name in _ENVIRONMENT)
    same_sandbox &= not has_new_base
    kept = state.sandbox if task.finished_at and state.finished and same_sandbox else None
    if request.services and task.status != pb.TASK_STATUS_SUCCEEDED:
        kept = None  # that ending killed every process
    baseline = state.trials[BASELINE].patched.checks
    if not same_sandbox or parent.checks != request.checks or len(baseline) < len(request.checks):
        baseline = []
    initial = InitialState(
        messages=[encode(message) for message in conversation.messages],
        context=conversation.context,
        workspace_artifact_id=state.workspace_artifact_id,
        base_commit=state.base_commit,
        included_commits=state.included_commits[-MAX_INCLUDED_COMMITS:],
        pushed_commits=state.pushed_commits[-MAX_INCLUDED_COMMITS:],
        previous_base=state.initial.previous_base,
        written=state.written,
        is_rewound=rewound or state.initial.is_rewound,
        base_is_patched=state.initial.base_is_patched,
        trusted_hosts=state.initial.trusted_hosts,
        may_have_conflicts=state.initial.may_have_conflicts,
        files=state.files,
        withheld=sorted(withheld(parent, state.files)),
        sandbox=kept and kept.model_copy(update={"inherited": True}),
        loss=state.loss_notice() if state.sandbox and not kept else conversation.loss,
        baseline=[MessageToDict(check.run) for check in baseline],
        untouched_reports=state.untouched_reports if same_sandbox else {},
        setup_record=state.setup_record if same_sandbox else None,
        detection=state.detection if same_sandbox else None,
        patched_setup=state.patched_setup,
        results=state.results,
        output_artifact_ids=sorted(state.output_artifact_ids),
        plan=MessageToDict(conversation.plan),
        plan_approved=state.plan_approved,
        system=state.initial.system,
        tools=state.initial.tools,
    )
    if has_new_base:
        # An earlier continuation may have ended before its merge, and then that is still to do.
        previous = initial.previous_base = initial.previous_base or PreviousBase(
            artifact_id=state.workspace_artifact_id,
            commit=state.base_commit,
            files=state.files,
            reached_hosts=state.setup_record.hosts if state.setup_record else [],
            keeps_branch=request.HasField("publish"),
        )
        previous.keeps_branch &= parent.publish.branch == request.publish.branch
        initial.workspace_artifact_id = initial.base_commit = ""
        initial.files, initial.withheld = {}, []
    return initial


async def _state_at(store: Store, task_id: str, last: int) -> State:
    """Its `unsaved` names the calls whose changes may be missing.

    If that event is a branch's, so is the state.
    """
    whole = state = State(InitialState())
    branch, lost = 0, False
    async for event, metadata in replay(store.events, task_id):
        if metadata.origin:
            whole = State(metadata.origin)
        kind = event.WhichOneof("kind")
        if event.sequence <= last or kind in ("cloned", "rebased"):
            whole.apply(event, metadata)
            branch = event.branch
            state = whole.forks[branch] if branch else whole
        elif kind in ("attempt_started", "branch_chosen"):
            break
        elif event.branch != branch:
            continue
        elif event.HasField("files_changed") and metadata.through <= last:
            # A step's changes are stored a moment after its result, during the model's turn.
            state.apply_files(event, metadata)
        elif event.HasField("sandbox_changed"):
            lost = True
        elif not lost and (metadata.changed_paths is not None or kind in _ENDINGS):
            state.unsaved = {}  # a save came before this, and found no change
    return state
