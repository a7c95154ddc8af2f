"""A task's state, as a fold over its journal. Starting and recovering both come through here."""

from collections import Counter
from collections.abc import AsyncGenerator

from google.protobuf.json_format import ParseDict

from agent_service.journal.conversation import Call, Conversation
from agent_service.journal.metadata import EventMetadata, InitialState, PastResult, Topic
from agent_service.journal.spending import Spending, usage_from_proto
from agent_service.journal.trials import Runs, Trial
from agent_service.model.protocol import AssistantMessage, ToolMessage, UserMessage
from agent_service.model.stored import decode
from agent_service.store.events import Events
from agent_service.workspace.output import failure_in
from workcell.agent import v1 as pb

BASELINE = "baseline"
REBUILT = (
    "Your sandbox was replaced. The new one has the workspace with your changes, and the set-up "
    "has run again. Missing now: running processes, anything outside /workspace, changes to .git, "
    "and ignored files such as build output and caches."
)


async def replay(
    events: Events, task_id: str
) -> AsyncGenerator[tuple[pb.Event, EventMetadata], None]:
    after = 0
    while page := await events.page(task_id, after):
        for stored in page:
            detail = EventMetadata.model_validate_json(stored.detail)
            if stored.event.sequence == 1 and not detail.origin:
                detail.origin = InitialState.model_validate_json(await events.origin(task_id))
            yield stored.event, detail
        after = page[-1].event.sequence


class State:
    def __init__(self, origin: InitialState) -> None:
        self.origin = origin
        self.sequence = 0
        self.elapsed = 0.0
        self.keys: set[str] = set()
        self.spending = Spending()
        self.trace: dict[str, pb.TraceEntry] = {}
        self.letters: list[str] = []
        self.attempt = 1
        self.finished = False

        self.workspace_artifact_id = origin.workspace_artifact_id
        self.base_commit = origin.base_commit
        self.sandbox = origin.sandbox
        self.sandbox_changed_at = 0
        self.sandbox_lost_at = 0
        self.files_changed_at = 0
        before = [pb.Check(run=ParseDict(run, pb.CommandRun())) for run in origin.baseline]
        self.trials = {BASELINE: Trial(Runs(before))}
        self.untouched_reports = dict(origin.untouched_reports)
        self.setup_record = origin.setup_record
        self._briefing = ""
        self.output_artifact_ids = set(origin.output_artifact_ids)
        self.plan_approved = origin.plan_approved
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        origin = self.origin
        self.main = Conversation("", origin.goal, [decode(m) for m in origin.messages])
        self.main.plan = ParseDict(origin.plan, pb.Plan())
        self.main.loss = origin.loss
        self.main.add_to_last_message(self._briefing)
        for text in self.letters:
            self.main.hear(text)
        self.conversations = {"": self.main}
        self.files = dict(origin.files)
        self.unsaved: dict[str, list[str]] = {}
        """For each call whose changes are not stored yet, the paths that it named."""
        self.unsaved_through = 0
        self.results = dict(origin.results)
        self.told: Counter[Topic | None] = Counter()
        self.patched_setup = origin.patched_setup
        self._disputed_trial = ""

    @property
    def trial(self) -> str:
        """Names the run of the checks that is about the present answer and files."""
        # An agent that stands by its changed tests has changed nothing that needs another run.
        return self._disputed_trial or f"round-{self.main.answered_at}-{self.files_changed_at}"

    def apply(self, event: pb.Event, detail: EventMetadata) -> None:
        self.sequence, self.elapsed = event.sequence, detail.elapsed
        self.keys.add(detail.key)
        if detail.sub_agent:
            goal = event.user_message.text
            self.conversations[event.parent_call_id] = Conversation(
                event.parent_call_id, goal, [UserMessage(goal)], detail.sub_agent
            )
            return
        conversation = self.conversations[event.parent_call_id]
        match event.WhichOneof("kind"):
            case "model_turn":
                self._turn(conversation, event, detail)
            case "model_retry":
                self.spending.add(usage_from_proto(event.model_retry.usage))
            case "compacted":
                done = event.compacted
                self.spending.add(usage_from_proto(done.usage))
                conversation.compact(done.summary, done.messages_replaced, detail.pinned)
            case "user_message":
                self._message(conversation, event.user_message.text, detail.topic)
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
                self._result(conversation, event, detail)
            case "cloned":
                self.workspace_artifact_id = detail.artifact_id
                self.base_commit = event.cloned.commit
            case "sandbox_changed":
                self._change_sandbox(event, detail)
            case "files_changed":
                self.apply_files(event, detail)
            case "setup" | "check":
                self._command_run(event, detail)
            case "attempt_started":
                self.attempt = event.attempt_started.attempt
                self.sandbox, self.sandbox_changed_at = None, event.sequence
                self._begin_attempt()
            case "finished":
                self.finished, self.unsaved = True, {}

    def apply_files(self, event: pb.Event, detail: EventMetadata) -> None:
        for path, section in detail.sections.items():
            if section:
                self.files[path] = section
            else:
                self.files.pop(path, None)
        self.sandbox, self.files_changed_at = detail.sandbox, event.sequence
        self.unsaved, self._disputed_trial = {}, ""

    def _command_run(self, event: pb.Event, detail: EventMetadata) -> None:
        self.setup_record = detail.setup_record or self.setup_record
        self.untouched_reports |= detail.untouched_reports
        if detail.trial:
            self.trials.setdefault(detail.trial, Trial()).apply(event, detail)
        if detail.briefing:
            self._briefing = detail.briefing
            self.main.add_to_last_message(detail.briefing)

    def _turn(self, conversation: Conversation, event: pb.Event, detail: EventMetadata) -> None:
        message = decode(detail.message or {})
        assert isinstance(message, AssistantMessage)
        usage = usage_from_proto(event.model_turn.usage)
        self.spending.steps = event.model_turn.step
        self.spending.add(usage, [call.name for call in message.calls])
        conversation.take_turn(message, usage, event.model_turn.step, event.sequence)
        conversation.truncated = detail.truncated

    def _message(self, conversation: Conversation, text: str, topic: Topic | None) -> None:
        conversation.hear(text)
        self.told[topic] += 1
        if topic == "letter":
            self.letters.append(text)
            conversation.gave_up = ""
        elif topic == "tests":
            self._disputed_trial = self.trial
        elif topic == "loss":
            conversation.loss = ""
        elif topic == "repetition":
            conversation.repetition.warned()

    def _announce(self, call: Call, event: pb.Event) -> None:
        announced = call.announced = event.tool_call
        call.released_at = event.sequence
        self.trace[call.id] = pb.TraceEntry(
            step=call.step, tool=announced.name, input=call.input, call_id=call.id
        )

    def _result(self, conversation: Conversation, event: pb.Event, detail: EventMetadata) -> None:
        result = event.tool_result
        call = _call(conversation, result.call_id)
        self.trace[call.id].output, self.trace[call.id].error = result.output, result.error
        text = f"Error: {result.error}" if result.error else result.output
        message = decode(detail.message) if detail.message else ToolMessage(call.request.id, text)
        assert isinstance(message, ToolMessage)
        conversation.settle(call, message, result.error or failure_in(result.output))
        conversation.gave_up = detail.gave_up or conversation.gave_up
        if result.HasField("usage"):
            self.spending.add(usage_from_proto(result.usage), [result.name])
        if result.artifact_id:
            self.output_artifact_ids.add(result.artifact_id)
        if not result.error:
            past = PastResult(output=result.output, artifact_id=result.artifact_id)
            self.results[result.name] = past
            self.plan_approved |= result.name == "exit_plan"
        if detail.changed_paths is not None:
            self.unsaved[f"{result.name} in step {call.step} ({call.id})"] = detail.changed_paths
            self.unsaved_through = event.sequence

    def _change_sandbox(self, event: pb.Event, detail: EventMetadata) -> None:
        self.sandbox, self.sandbox_changed_at = detail.sandbox, event.sequence
        if detail.sandbox:
            self.patched_setup |= detail.sandbox.patched_setup
        else:
            self.sandbox_lost_at = event.sequence
            news = self.news_of_loss()
            for conversation in self.conversations.values():
                conversation.loss = news
            self.unsaved = {}

    def must_hear_of_loss(self, conversation: Conversation) -> bool:
        """An agent that has answered is given another turn only if its changes may be missing."""
        loss = conversation.loss
        return bool(loss) and (conversation.answer is None or loss != REBUILT)

    def news_of_loss(self) -> str:
        if not self.unsaved:
            return self.main.loss or REBUILT
        return f"{REBUILT} File changes by {', '.join(self.unsaved)} may be missing too."


def _call(conversation: Conversation, call_id: str) -> Call:
    return next(call for call in conversation.calls if call.id == call_id)
