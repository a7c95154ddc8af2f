"""One agent's history with its model: the main agent's, or a sub-agent's."""

import re
from dataclasses import dataclass, field, replace

from google.protobuf.struct_pb2 import Struct

from agent_service.journal.metadata import Context, ContextEntry, SubAgent
from agent_service.journal.repetition import Repetition
from agent_service.model.compaction import apply_compaction
from agent_service.model.protocol import (
    AssistantMessage,
    LastEncoded,
    Message,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from agent_service.model.tokens import estimate_tokens
from agent_service.proto_values import to_struct
from agent_service.request_rules import models_of
from workcell.agent import v1 as pb

_STEP_STATES = {
    number: name.removeprefix("PLAN_STEP_STATE_").lower()
    for name, number in pb.PlanStepState.items()
}


def turn_sequence(call_id: str) -> int:
    """The event of the turn that made the call, or 0 if no call can have this id."""
    found = re.fullmatch(r"call_([0-9]{1,9})_[0-9]+", call_id)
    return int(found[1]) if found else 0


def call_id(turn_sequence: int, number: int) -> str:
    return f"call_{turn_sequence}_{number}"


@dataclass
class CallState:
    """A tool call of the latest turn, and how far it has come."""

    id: str
    """Comes from its place in the journal, so it is the same after a crash."""
    request: ToolCall
    step: int
    announced: pb.ToolCall | None = None
    released_at: int = 0
    """The event from which it was free to run; 0 while it is held back."""
    asked: dict[int, pb.InputNeeded] = field(default_factory=dict)
    answered: set[int] = field(default_factory=set)
    result: ToolMessage | None = None
    failure: str = ""

    @property
    def input(self) -> Struct:
        """Whole, where the event that announced it may be clipped."""
        return to_struct(self.request.arguments)


@dataclass
class Conversation:
    id: str
    """Empty for the main agent, and else the id of the call that started the sub-agent."""
    goal: str
    messages: list[Message]
    sub_agent: SubAgent | None = None
    context: Context = field(default_factory=dict)
    plan: pb.Plan = field(default_factory=pb.Plan)
    tier: int = 0
    """Its model's place in `model.escalation`."""
    plans: list[str] = field(default_factory=list)
    """Those that it has proposed, until the task goes on with one branch."""
    calls: list[CallState] = field(default_factory=list)
    """Empty again once all have their results."""
    answer: str | None = None
    """The latest turn's text, if that made no calls and nothing was said since."""
    answered_at: int = 0
    truncated: bool = False
    loss: str = ""
    """What the model is yet to be told of a lost sandbox."""
    gave_up: str = ""
    """Why, if it did."""
    repetition: Repetition = field(default_factory=Repetition)
    last_encoded: LastEncoded = field(default_factory=LastEncoded, compare=False, repr=False)
    _counted: tuple[int, int] = (0, 0)

    def model(self, request: pb.RunTaskRequest) -> str:
        return self.sub_agent.model if self.sub_agent else models_of(request)[self.tier]

    def add_user_message(self, text: str) -> None:
        self.messages.append(UserMessage(text))
        self.answer = None

    def add_to_goal(self, text: str) -> None:
        """No summary replaces it."""
        self.goal = "\n\n".join(filter(None, [self.goal, text]))

    def add_to_last_message(self, text: str) -> None:
        if text:
            last = self.messages[-1]
            self.messages[-1] = replace(last, text=f"{last.text}\n\n{text}")

    def add_context(self, path: str, entry: ContextEntry) -> None:
        """It joins a message that the model is yet to read, and never a tool's output."""
        if entry.digest:
            self.context[path] = entry
        else:
            self.context.pop(path, None)
        if isinstance(self.messages[-1], UserMessage):
            self.add_to_last_message(entry.text)
        else:
            self.add_user_message(entry.text)

    def take_turn(self, message: AssistantMessage, usage: Usage, step: int, sequence: int) -> None:
        self.messages.append(message)
        self.calls = [
            CallState(call_id(sequence, index), request, step)
            for index, request in enumerate(message.calls, 1)
        ]
        self.answer = None if self.calls else message.text
        self.answered_at = sequence
        if usage.prompt_tokens:
            self._counted = (len(self.messages), usage.prompt_tokens + usage.completion_tokens)

    def add_result(self, call: CallState, result: ToolMessage, failure: str) -> None:
        """Results join the history together, in the order of the calls and not of their ends."""
        call.result, call.failure = result, failure
        results = [call.result for call in self.calls if call.result]
        if len(results) == len(self.calls):
            self.messages += results
            self.repetition.observe(
                [call.request for call in self.calls],
                [result.text for result in results],
                [call.failure for call in self.calls],
            )
            self.calls = []

    def pinned(self) -> str:
        """What a summary must not replace."""
        steps = [
            f"{step.id}. [{_STEP_STATES[step.state]}] {step.text}"
            + (f" (after {', '.join(step.depends_on)})" if step.depends_on else "")
            for step in self.plan.steps
        ]
        opening = "\n\n".join([self.goal, *(entry.text for entry in self.context.values())])
        return "\n".join([opening, "\nYour plan:", *steps]) if steps else opening

    def compact(self, summary: str, replaced: int, pinned: str) -> None:
        self.messages = apply_compaction(self.messages, summary, replaced, pinned)
        self._counted = (0, 0)

    def reported_tokens(self) -> int | None:
        """The provider's last count, plus an estimate for what came since."""
        messages, tokens = self._counted
        return tokens + estimate_tokens(self.messages[messages:]) if messages else None
