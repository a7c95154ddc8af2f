"""What a task leaves in its memory space. It is read off the journal, so it costs no model call."""

import asyncio
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from sqlalchemy import Connection

from agent_service.journal.inbox import NO_ANSWER, WITHDRAWN, Inbox, answer_key
from agent_service.journal.journal import Journal
from agent_service.journal.repetition import without_noise
from agent_service.journal.state import BASELINE, State
from agent_service.memory.wording import MAX_ENTRY_CHARS, fingerprint, storable
from agent_service.proto_values import from_struct
from agent_service.store.memories import Entry, Memories, Space
from agent_service.text import head_and_tail
from workcell.agent import v1 as pb

Clean = Callable[[str], str]

GOAL_CHARS = 150
CAUSE_CHARS = 600
MAX_COMMANDS = 6
MAX_COMMAND_CHARS = 250
MAX_CORRECTIONS = 10
PASSAGE_CHARS = 1200
MAX_PASSAGES = 1000

_ONLY_LOOKS = re.compile(
    r"(cd \S+ && )?(ls|cat|head|tail|grep|rg|find|pwd|echo|wc|which|sed"
    r"|git (status|diff|log|show))\b"
)
_PASSAGE = re.compile(rf"\S.{{0,{PASSAGE_CHARS}}}(?!\S)|\S{{{PASSAGE_CHARS}}}", re.DOTALL)


@dataclass(frozen=True)
class FinishedTask:
    request: pb.RunTaskRequest
    state: State
    inbox: Inbox
    result: pb.Result
    memory_tools: list[str]
    """Their calls are left out, or copies would outlive the deletion of an entry or a journal."""


async def recording(
    memories: Memories, journal: Journal, task: FinishedTask
) -> Callable[[Connection], None] | None:
    """Goes into the transaction of the `finished` event, so it happens once, and with it."""
    if not task.request.memory:
        return None
    claim, clean = journal.claim, partial(storable, masker=journal.masker)
    is_read_only = task.request.permission_mode == pb.PERMISSION_MODE_READ_ONLY
    entries, passages = await asyncio.to_thread(
        lambda: (
            [] if is_read_only else list(_entries(task, clean)),
            list(islice(_passages(task, clean), MAX_PASSAGES)),
        )
    )
    space = Space(claim.tenant, task.request.memory)
    return lambda connection: memories.write(connection, space, claim.task_id, entries, passages)


def _entries(task: FinishedTask, clean: Clean) -> Iterator[Entry]:
    # Text is masked before it is cut, or a cut could leave half of a secret behind.
    goal = "\nThe goal was: " + " ".join(clean(task.request.goal).split())[:GOAL_CHARS]

    def entry(fact: str, gist: str) -> Entry:
        return Entry(fingerprint(clean(gist)), head_and_tail(clean(fact), MAX_ENTRY_CHARS) + goal)

    if task.result.status == pb.TASK_STATUS_SUCCEEDED and (commands := _commands_that_worked(task)):
        yield entry("These commands worked:\n" + "\n".join(commands), str(sorted(commands)))
    failed = {
        check.run.command: check.run
        for name, trial in task.state.trials.items()
        for check in trial.patched.checks
        if name != BASELINE and not check.run.passed
    }
    for command, check in failed.items():
        cause = clean(check.output).strip()[-CAUSE_CHARS:] or f"exit code {check.exit_code}"
        outcome = (
            "A later patch passed it." if task.result.verified else "The task ended unverified."
        )
        gist = f"{command}\n{without_noise(clean(check.output))[-CAUSE_CHARS:]}\n{outcome}"
        yield entry(f"The check `{command}` failed on a patch:\n{cause}\n{outcome}", gist)
    # A correction may mean something else beside another goal, so the goal is part of the fact.
    for correction in [*_denials(task), *task.state.caller_messages][-MAX_CORRECTIONS:]:
        yield entry(f"A person corrected the agent: {correction}", correction + goal)


def _commands_that_worked(task: FinishedTask) -> list[str]:
    worked = task.state.commands | {check.command: check.passed for check in task.result.checks}
    return [
        command
        for command, passed in worked.items()
        if passed and len(command) <= MAX_COMMAND_CHARS
        if "\n" not in command and not _ONLY_LOOKS.match(command)
    ][-MAX_COMMANDS:]


def _denials(task: FinishedTask) -> Iterator[str]:
    for call in task.result.trace:
        answer = task.inbox.messages.get(answer_key(call.call_id, pb.INPUT_KIND_APPROVAL), b"")
        reason = pb.AnswerToolCallRequest.FromString(answer).deny
        if reason not in ("", NO_ANSWER, WITHDRAWN):
            yield f"{reason}\nThat denied the call: {_described(call)}"


def _passages(task: FinishedTask, clean: Clean) -> Iterator[str]:
    """The most telling first, as a long journal is cut."""
    parts = [
        ("Goal", task.request.goal),
        ("Answer", task.result.output),
        ("Error", task.result.error.message),
    ]
    parts += [("Message", text) for text in task.state.caller_messages]
    parts += [("Check", f"{check.command}\n{check.after.output}") for check in task.result.checks]
    parts += [("Context", task.request.context)]
    parts += [
        (f"Step {call.step}", f"{_described(call)}\n{call.error or call.output}")
        for call in reversed(task.result.trace)
        if call.tool not in task.memory_tools
    ]
    for label, text in parts:
        yield from (f"{label}: {piece}" for piece in _PASSAGE.findall(clean(text)))


def _described(call: pb.TraceEntry) -> str:
    return " ".join([call.tool, *map(str, from_struct(call.input).values())])
