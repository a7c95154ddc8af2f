"""A task's state, as a fold over its journal. Starting and recovering both come through here."""

from collections import Counter
from collections.abc import AsyncGenerator, Collection
from copy import deepcopy
from typing import NamedTuple

from google.protobuf.json_format import ParseDict
from google.protobuf.timestamp_pb2 import Timestamp

from agent_service.journal.branches import count_event, new_branch
from agent_service.journal.conversation import CallState, Conversation
from agent_service.journal.metadata import (
    FROM_CALLER,
    AttachedSandbox,
    CachedSetup,
    Context,
    ContextEntry,
    EventMetadata,
    ForkSource,
    InitialState,
    PastResult,
    PlannedCommit,
    Topic,
)
from agent_service.journal.spending import Spending, usage_from_proto
from agent_service.journal.trials import Runs, Trial
from agent_service.model.protocol import AssistantMessage, LastEncoded, ToolMessage, UserMessage
from agent_service.model.stored import decode
from agent_service.store.events import PAGE_EVENTS, Events
from agent_service.text import without_instruction_tags
from workcell.agent import v1 as pb

BASELINE = "baseline"
PLAN_APPROVAL = "exit_plan"
"""A successful result of this name is how a journal records that the plan was approved."""
MAX_LESSONS = 3
REBUILT = (
    "Your sandbox was replaced. The new one has the workspace with your changes, and the set-up "
    "has run again. Missing now: running processes, anything outside the workspace, changes to "
    ".git, and ignored files such as build output and caches."
)


async def replay(
    events: Events, task_id: str, kinds: Collection[str] = (), after: int = 0
) -> AsyncGenerator[tuple[pb.Event, EventMetadata], None]:
    while True:
        page = await events.page(task_id, after, kinds=kinds)
        for stored in page:
            metadata = EventMetadata.model_validate_json(stored.metadata)
            metadata.stored_bytes = stored.size
            if stored.event.sequence == 1 and not metadata.origin:
                origin = await events.initial_state(task_id)
                metadata.origin = InitialState.model_validate_json(origin)
                metadata.stored_bytes += len(origin)
            yield stored.event, metadata
        if len(page) < PAGE_EVENTS:
            return
        after = page[-1].event.sequence


class Tier(NamedTuple):
    """How far a task has come through `model.escalation`."""

    number: int = 0
    attempts: int = 1
    """On this model, with the present one."""
    steps_before: int = 0


class State:
    """A branch has a copy of its own, which shares only the spending, the trace and `branches`."""

    def __init__(self, initial: InitialState) -> None:
        self.initial = initial
        self.sequence = 0
        self.time = Timestamp()
        """Of the last event."""
        self.stored_bytes = 0
        self.elapsed = 0.0
        self.keys: set[str] = set()
        self.spending = Spending()
        self.trace: dict[str, pb.TraceEntry] = {}
        self.caller_messages: list[str] = []
        self.commands: dict[str, bool] = {}
        """Whether each of the agent's commands passed when it last ran."""
        self.attempt = 1
        self.tier = Tier()
        self._lessons: list[str] = []
        self.branches: dict[int, pb.BranchResult] = {}
        self.forks: dict[int, State] = {}
        """The states of this attempt's branches, until one is chosen."""
        self.finished = False

        self.workspace_artifact_id = initial.workspace_artifact_id
        self.base_commit = initial.base_commit
        self.included_commits = list(initial.included_commits)
        self.pushed_commits = list(initial.pushed_commits)
        self.written = dict(initial.written)
        self.pending_push: PlannedCommit | None = None
        self.published: pb.Published | None = None
        self.sandbox = initial.sandbox
        self.sandbox_changed_at = 0
        self.sandbox_lost_at = 0
        self.files_changed_at = 0
        before = [pb.Check(run=ParseDict(run, pb.CommandRun())) for run in initial.baseline]
        self.trials = {BASELINE: Trial(Runs(before))}
        self.untouched_reports = dict(initial.untouched_reports)
        self.setup_record = initial.setup_record
        self.cached_setup: CachedSetup | None = None
        """A continuation looks for itself, since its image or its secrets may differ."""
        self._opening_context: Context = {}
        self.detection = initial.detection
        self._briefing = ""
        self.output_artifact_ids = set(initial.output_artifact_ids)
        self.plan_approved = initial.plan_approved
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        initial = self.initial
        self.main = Conversation("", initial.goal, [decode(m) for m in initial.messages])
        self.main.tier = self.tier.number
        self.main.plan = ParseDict(initial.plan, pb.Plan())
        self.main.loss = initial.loss
        self.main.context = dict(initial.context)
        for path, entry in self._opening_context.items():
            self.main.add_context(path, entry)
        self.main.add_to_last_message(self._briefing)
        for text in self._lessons:
            self.main.add_to_last_message(text)
            self.main.add_to_goal(text)
        for text in self.caller_messages:
            self.main.add_user_message(text)
        self.conversations = {"": self.main}
        self.files = dict(initial.files)
        self.unsaved: dict[str, list[str]] = {}
        """For each call whose changes are not stored yet, the paths that it named."""
        self.unsaved_through = 0
        self.results = dict(initial.results)
        self.message_counts: Counter[Topic | None] = Counter()
        self.patched_setup = initial.patched_setup
        self._disputed_trial = ""
        self.attempt_started_at, self.calls_before_attempt = self.sequence, len(self.trace)
        self.branch = 0
        """The branch whose state this is, or whose state the task has gone on with."""
        self.fork_source: ForkSource | None = None
        self.spare_sandbox: AttachedSandbox | None = None
        """The one that a branch had no more use for when it ended."""

    @property
    def trial(self) -> str:
        """Names the run of the checks that is about the present answer and files."""
        # An agent that stands by its changed tests has changed nothing that needs another run.
        return self._disputed_trial or f"round-{self.main.answered_at}-{self.files_changed_at}"

    def apply(self, event: pb.Event, metadata: EventMetadata) -> None:
        stored_bytes = self.stored_bytes + metadata.stored_bytes
        if event.HasField("branch_started"):
            self._start_branch(event, metadata)
        elif event.HasField("branch_chosen"):
            self._choose(event.branch_chosen.branch)
        elif event.branch:
            self.forks[event.branch]._apply_own(event, metadata)
            count_event(self.branches[event.branch], event)
        else:
            self._apply_own(event, metadata)
        self.sequence, self.elapsed = event.sequence, metadata.elapsed
        self.time, self.stored_bytes = event.time, stored_bytes

    def _start_branch(self, event: pb.Event, metadata: EventMetadata) -> None:
        """The first takes over the task's sandbox."""
        shared = [self.spending, self.trace, self.branches]
        # These may be large, and are only ever replaced.
        fixed = [self.initial, self.setup_record, *self.untouched_reports.values()]
        kept = {id(each): each for each in (*shared, *fixed, *self.main.messages)}
        left_out: dict[int, object] = {id(self.forks): {}, id(self.conversations): {}}
        left_out[id(self.main.last_encoded)] = LastEncoded()
        fork = deepcopy(self, kept | left_out)
        fork.conversations[""], fork.main.plans = fork.main, []
        fork.branch, fork.fork_source = event.branch, metadata.fork_source
        fork.sequence = fork.sandbox_changed_at = event.sequence
        brief = without_instruction_tags(metadata.briefing)
        fork.main.add_user_message(brief)
        fork.main.add_to_goal(brief)
        self.forks[event.branch], self.branches[event.branch] = fork, new_branch(event)
        self.sandbox = None

    def _choose(self, branch: int) -> None:
        """In place, since all the parts of a run hold this object."""
        self.branches[branch].chosen = True
        vars(self).update(vars(self.forks[branch]), fork_source=None)

    def _apply_own(self, event: pb.Event, metadata: EventMetadata) -> None:
        self.sequence = event.sequence
        self.keys.add(metadata.key)
        if metadata.sub_agent:
            goal = without_instruction_tags(event.user_message.text)
            child = Conversation(
                event.parent_call_id, goal, [UserMessage(goal)], metadata.sub_agent
            )
            for path, entry in self.main.context.items():
                child.add_context(path, entry)
            self.conversations[child.id] = child
            return
        conversation = self.conversations[event.parent_call_id]
        match event.WhichOneof("kind"):
            case "model_turn":
                self._turn(conversation, event, metadata)
            case "model_retry":
                retry = event.model_retry
                self.spending.add(usage_from_proto(retry.usage), model=retry.model)
            case "compacted":
                done = event.compacted
                self.spending.add(usage_from_proto(done.usage), model=done.model)
                summary = without_instruction_tags(done.summary)
                conversation.compact(summary, done.messages_replaced, metadata.pinned)
            case "user_message":
                self._message(conversation, event.user_message.text, metadata.topic)
            case "context_added":
                self._add_context(conversation, event.context_added, metadata.context_digest)
            case "plan":
                conversation.plan = event.plan
            case "tool_call":
                self._announce(_call(conversation, event.tool_call.call_id), event)
            case "input_needed":
                call = _call(conversation, event.input_needed.call_id)
                call.asked[event.input_needed.kind], call.released_at = event.input_needed, 0
            case "input_answered":
                call = _call(conversation, event.input_answered.call_id)
                call.answered, call.released_at = set(call.asked), event.sequence
            case "tool_result":
                self._result(conversation, event, metadata)
            case "cloned":
                self.workspace_artifact_id = metadata.artifact_id
                self.base_commit = event.cloned.commit
            case "rebased":
                self._rebase(event.rebased, metadata)
            case "push":
                self._push(event.push, metadata)
            case "sandbox_changed":
                self._change_sandbox(event, metadata)
            case "files_changed":
                self.apply_files(event, metadata)
            case "setup_detected" | "setup_cache" | "setup" | "service" | "check":
                self._command_run(event, metadata)
            case "attempt_started":
                self._start_over(event, metadata)
            case "branch_ended" if self.sandbox and not metadata.sandbox:
                self.spare_sandbox = self.sandbox
                self._change_sandbox(event, metadata)
            case "finished":
                self.finished, self.unsaved = True, {}

    def _start_over(self, event: pb.Event, metadata: EventMetadata) -> None:
        self.attempt = event.attempt_started.attempt
        if self.branch or metadata.tier != self.tier.number:  # it is meant to take another way
            self.plan_approved = self.initial.plan_approved
        if metadata.tier == self.tier.number:
            self.tier = self.tier._replace(attempts=self.tier.attempts + 1)
        else:
            self.tier = Tier(metadata.tier, steps_before=self.spending.steps)
        if lessons := without_instruction_tags(metadata.briefing):
            self._lessons = [*self._lessons, lessons][-MAX_LESSONS:]
        self.sandbox, self.sandbox_changed_at = None, event.sequence
        self._begin_attempt()

    def apply_files(self, event: pb.Event, metadata: EventMetadata) -> None:
        for path, section in metadata.sections.items():
            if section:
                self.files[path] = section
                self.written[path] = section.added or self.written.get(path, False)
            else:
                self.files.pop(path, None)
        self.sandbox, self.files_changed_at = metadata.sandbox, event.sequence
        self.unsaved, self._disputed_trial = {}, ""
        if self.fork_source and not self.fork_source.is_untouched:
            self.fork_source = None

    def _rebase(self, rebased: pb.Rebased, metadata: EventMetadata) -> None:
        """It changes what the task starts from, so that each attempt starts from the merge."""
        assert metadata.rebase
        self.files = dict(metadata.rebase.files)
        self.included_commits = list(metadata.rebase.included_commits)
        self.patched_setup &= bool(self.files)
        for path, section in self.files.items():  # the merge may have followed a renamed file
            self.written.setdefault(path, section.added)
        changes = dict(metadata.rebase) | {
            "previous_base": None,
            "patched_setup": self.patched_setup,
            "may_have_conflicts": self.initial.may_have_conflicts or bool(rebased.conflicts),
        }
        self.initial = self.initial.model_copy(update=changes)
        self._brief(metadata.briefing)

    def _push(self, push: pb.Push, metadata: EventMetadata) -> None:
        self.pending_push = None if push.done else metadata.planned_commit
        if push.done:
            self.published = pb.Published(branch=push.branch, commit=push.commit)
        elif push.commit not in self.included_commits:  # it may arrive with no later event
            self.included_commits.append(push.commit)
            self.pushed_commits.append(push.commit)

    def _command_run(self, event: pb.Event, metadata: EventMetadata) -> None:
        self.setup_record = metadata.setup_record or self.setup_record
        self.cached_setup = metadata.cached_setup or self.cached_setup
        self.detection = metadata.detection or self.detection
        self.untouched_reports |= metadata.untouched_reports
        if metadata.trial:
            self.trials.setdefault(metadata.trial, Trial()).apply(event, metadata)
        if metadata.briefing:
            self._brief(metadata.briefing)

    def _brief(self, text: str) -> None:
        text = without_instruction_tags(text)
        self._briefing = "\n\n".join(filter(None, [self._briefing, text]))
        self.main.add_to_last_message(text)

    def _turn(self, conversation: Conversation, event: pb.Event, metadata: EventMetadata) -> None:
        message = decode(metadata.message or {})
        assert isinstance(message, AssistantMessage)
        usage = usage_from_proto(event.model_turn.usage)
        self.spending.steps = event.model_turn.step
        self.spending.add(usage, [call.name for call in message.calls], message.model)
        conversation.take_turn(message, usage, event.model_turn.step, event.sequence)
        conversation.truncated = metadata.truncated

    def _message(self, conversation: Conversation, text: str, topic: Topic | None) -> None:
        text = text if topic == FROM_CALLER else without_instruction_tags(text)
        conversation.add_user_message(text)
        self.message_counts[topic] += 1
        if topic == FROM_CALLER:
            self.caller_messages.append(text)
            conversation.gave_up = ""
        elif topic == "tests":
            self._disputed_trial = self.trial
        elif topic == "loss":
            conversation.loss = ""
        elif topic == "repetition":
            conversation.repetition.warned()

    def _add_context(self, conversation: Conversation, added: pb.ContextAdded, digest: str) -> None:
        entry = ContextEntry(text=added.text, digest=digest)
        conversation.add_context(added.path, entry)
        if not self.spending.steps:
            self._opening_context[added.path] = entry

    def _announce(self, call: CallState, event: pb.Event) -> None:
        announced = call.announced = event.tool_call
        call.released_at = event.sequence
        self.trace[call.id] = pb.TraceEntry(
            step=call.step,
            tool=announced.name,
            input=call.input,
            call_id=call.id,
            branch=event.branch,
        )

    def _result(self, conversation: Conversation, event: pb.Event, metadata: EventMetadata) -> None:
        result = event.tool_result
        call = _call(conversation, result.call_id)
        self.trace[call.id].output, self.trace[call.id].error = result.output, result.error
        text = f"Error: {result.error}" if result.error else result.output
        message = (
            decode(metadata.message) if metadata.message else ToolMessage(call.request.id, text)
        )
        assert isinstance(message, ToolMessage)
        failure = result.error
        if command := metadata.command:
            self.commands[command.line] = command.passed
            # A command that fails in silence may be a `grep` or a `test`.
            failure = "" if command.passed or command.is_silent else result.output
        conversation.add_result(call, message, failure)
        conversation.gave_up = metadata.gave_up or conversation.gave_up
        conversation.plans = metadata.plans or conversation.plans
        if result.HasField("usage"):
            self.spending.add(usage_from_proto(result.usage), [result.name])
        if result.artifact_id:
            self.output_artifact_ids.add(result.artifact_id)
        if not result.error:
            self.results[result.name] = PastResult(
                output=result.output,
                artifact_id=result.artifact_id,
                sandbox_id=self.sandbox.id if self.sandbox else "",
            )
            self.plan_approved |= result.name == PLAN_APPROVAL or bool(metadata.plans)
        if metadata.changed_paths is not None:
            self.unsaved[f"{result.name} in step {call.step} ({call.id})"] = metadata.changed_paths
            self.unsaved_through = event.sequence

    def _change_sandbox(self, event: pb.Event, metadata: EventMetadata) -> None:
        self.sandbox, self.sandbox_changed_at = metadata.sandbox, event.sequence
        if metadata.sandbox:
            self.patched_setup |= metadata.sandbox.patched_setup
            if self.fork_source and metadata.sandbox.patched_setup > self.fork_source.patched_setup:
                self.fork_source = None  # the branch has run the setup on its own changes
        else:
            self.sandbox_lost_at = event.sequence
            notice = self.loss_notice()
            for conversation in self.conversations.values():
                conversation.loss = notice
            self.unsaved = {}

    def needs_loss_notice(self, conversation: Conversation) -> bool:
        """An agent that has answered is given another turn only if its changes may be missing."""
        loss = conversation.loss
        return bool(loss) and (conversation.answer is None or loss != REBUILT)

    def loss_notice(self) -> str:
        if not self.unsaved:
            return self.main.loss or REBUILT
        return f"{REBUILT} File changes by {', '.join(self.unsaved)} may be missing too."


def _call(conversation: Conversation, call_id: str) -> CallState:
    return next(call for call in conversation.calls if call.id == call_id)
