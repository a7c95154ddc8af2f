"""What a task leaves in its memory space. It is read off the journal, so it costs no model call."""

import asyncio
import re
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from sqlalchemy import Connection

from agent_service.journal.inbox import NO_ANSWER, answer_key
from agent_service.journal.repetition import without_noise
from agent_service.journal.state import BASELINE
from agent_service.memory.wording import fingerprint, storable
from agent_service.proto_values import from_struct
from agent_service.runner.run import Run
from agent_service.store.memories import Entry, Space
from agent_service.text import head_and_tail
from agent_service.tools.builtin.memory import MAX_ENTRY_CHARS, recall, remember
from agent_service.workspace.output import failure_in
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


async def recording(run: Run, result: pb.Result) -> Callable[[Connection], None] | None:
    """Goes into the transaction of the `finished` event, so it happens once, and with it."""
    if not run.request.memory:
        return None
    claim, clean = run.journal.claim, partial(storable, masker=run.journal.masker)
    reading = run.request.permission_mode == pb.PERMISSION_MODE_READ_ONLY
    entries, journal = await asyncio.to_thread(
        lambda: (
            [] if reading else list(_entries(run, result, clean)),
            list(islice(_passages(run, result, clean), MAX_PASSAGES)),
        )
    )
    space, memories = Space(claim.tenant, run.request.memory), run.services.store.memories
    return lambda connection: memories.write(connection, space, claim.task_id, entries, journal)


def _entries(run: Run, result: pb.Result, clean: Clean) -> Iterator[Entry]:
    # Text is masked before it is cut, or a cut could leave half of a secret behind.
    goal = "\nThe goal was: " + " ".join(clean(run.request.goal).split())[:GOAL_CHARS]

    def entry(fact: str, gist: str) -> Entry:
        return Entry(fingerprint(clean(gist)), head_and_tail(clean(fact), MAX_ENTRY_CHARS) + goal)

    if result.status == pb.TASK_STATUS_SUCCEEDED and (commands := _commands_that_worked(result)):
        yield entry("These commands worked:\n" + "\n".join(commands), str(sorted(commands)))
    failed = {
        check.run.command: check.run
        for name, trial in run.state.trials.items()
        for check in trial.patched.checks
        if name != BASELINE and not check.run.passed
    }
    for command, check in failed.items():
        cause = clean(check.output).strip()[-CAUSE_CHARS:] or f"exit code {check.exit_code}"
        outcome = "A later patch passed it." if result.verified else "The task ended unverified."
        gist = f"{command}\n{without_noise(clean(check.output))[-CAUSE_CHARS:]}\n{outcome}"
        yield entry(f"The check `{command}` failed on a patch:\n{cause}\n{outcome}", gist)
    # A correction may mean something else beside another goal, so the goal is part of the fact.
    for correction in [*_denials(run, result), *run.state.letters][-MAX_CORRECTIONS:]:
        yield entry(f"A person corrected the agent: {correction}", correction + goal)


def _commands_that_worked(result: pb.Result) -> list[str]:
    worked: dict[str, bool] = {}
    for call in result.trace:
        # By shape too: a client tool may have either name, and a huge input is clipped.
        match call.tool, from_struct(call.input):
            case _, {"background": True}:
                continue
            case "bash", {"command": str(command)}:
                pass
            case "execute", {"argv": list(argv)}:
                command = shlex.join(map(str, argv))
            case _:
                continue
        worked[command] = not (call.error or failure_in(f"\n{call.output}"))
    worked |= {check.command: check.passed for check in result.checks}
    return [
        command
        for command, passed in worked.items()
        if passed and len(command) <= MAX_COMMAND_CHARS
        if "\n" not in command and not _ONLY_LOOKS.match(command)
    ][-MAX_COMMANDS:]


def _denials(run: Run, result: pb.Result) -> Iterator[str]:
    for call in result.trace:
        letter = run.inbox.letters.get(answer_key(call.call_id, pb.INPUT_KIND_APPROVAL), b"")
        if (reason := pb.AnswerToolCallRequest.FromString(letter).deny) not in ("", NO_ANSWER):
            yield f"{reason}\nThat denied the call: {_described(call)}"


def _passages(run: Run, result: pb.Result, clean: Clean) -> Iterator[str]:
    """The most telling first, as a long journal is cut."""
    parts = [("Goal", run.request.goal), ("Answer", result.output), ("Error", result.error.message)]
    parts += [("Message", text) for text in run.state.letters]
    parts += [("Check", f"{check.command}\n{check.after.output}") for check in result.checks]
    parts += [("Context", run.request.context)]
    parts += [
        (f"Step {call.step}", f"{_described(call)}\n{call.error or call.output}")
        for call in reversed(result.trace)
        # Copies would keep an entry or a journal alive after its deletion.
        if call.tool not in (remember.name, recall.name)
    ]
    for label, text in parts:
        yield from (f"{label}: {piece}" for piece in _PASSAGE.findall(clean(text)))


def _described(call: pb.TraceEntry) -> str:
    return " ".join([call.tool, *map(str, from_struct(call.input).values())])
