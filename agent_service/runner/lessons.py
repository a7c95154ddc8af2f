"""What a failed attempt tells the next. It is read off the journal, so it costs no model call."""

import json

from agent_service.interruptions import TaskFailedError
from agent_service.journal.metadata import Files
from agent_service.proto_values import from_struct
from agent_service.runner.model_turn import model_request
from agent_service.runner.run import Run
from agent_service.text import fenced, head_and_tail
from agent_service.verification.protection import MAX_NAMED_FILES
from agent_service.workspace import patches
from agent_service.workspace.patch_secrets import shows_secret
from workcell._server.offloading import offload, offload_if_long
from workcell.agent import v1 as pb

MAX_DIFF_BYTES = 8000
MAX_ERROR_CHARS = 4000
MAX_QUOTED_CHARS = 600
LAST_CALLS = 5
# No summary may replace the lessons, so each gets only about a twentieth of a small window.
CHARS_PER_WINDOW_TOKEN = 0.2


async def lessons_for(model: str, run: Run, error: TaskFailedError) -> str:
    tokens = await run.services.models.input_limit(model_request(run.request, model=model))
    text = await offload_if_long(run.journal.masker.text, await _account(run, error))
    return head_and_tail(text, int(tokens * CHARS_PER_WINDOW_TOKEN))


async def _account(run: Run, error: TaskFailedError) -> str:
    state = run.state
    model = state.main.model(run.request) or run.services.models.primary

    async def quoted(text: str, limit: int = MAX_QUOTED_CHARS) -> str:
        # Masked before it is clipped, or a cut could leave half of a secret behind.
        return head_and_tail(await offload_if_long(run.journal.masker.text, text.strip()), limit)

    parts = [
        f"An earlier attempt at this goal, by {model}, failed "
        f"({error.reason}). Its changes were discarded. Use what it found, but trust none of its "
        "conclusions without checking them.",
        fenced(await quoted(error.message, MAX_ERROR_CHARS)),
    ]
    for branch in state.branches.values():
        if branch.last_sequence > state.attempt_started_at and branch.HasField("error"):
            plan = fenced(await quoted(branch.plan))
            parts.append(f"It tried this plan, which ended with {branch.error.reason}:\n{plan}")
    if calls := [await quoted(_described(call)) for call in _own_calls(run)[-LAST_CALLS:]]:
        parts.append("Its last tool calls:\n" + fenced("\n\n".join(calls)))
    if state.main.answer:
        parts.append(f"Its answer:\n{fenced(await quoted(state.main.answer, MAX_ERROR_CHARS))}")
    before = state.initial.files
    if changed := {path: each for path, each in state.files.items() if before.get(path) != each}:
        parts.append(f"It changed: {', '.join(patches.names(changed, MAX_NAMED_FILES))}")
        if diff := await _short_diff(run, changed):
            parts.append(f"Its diff, as far as it is short enough to show:\n{fenced(diff)}")
    return "\n\n".join(parts)


def _own_calls(run: Run) -> list[pb.TraceEntry]:
    state = run.state
    calls = list(state.trace.values())[state.calls_before_attempt :]
    return [call for call in calls if call.branch in (0, state.branch)]


def _described(call: pb.TraceEntry) -> str:
    arguments = json.dumps(from_struct(call.input), ensure_ascii=False)
    return f"{call.tool} {arguments}\n{call.error or call.output}"


async def _short_diff(run: Run, changed: Files) -> str:
    """Whole files only, the smallest first, since a diff's secrets can't be masked."""
    shown, room = {}, MAX_DIFF_BYTES
    for path, section in sorted(changed.items(), key=lambda item: item[1].end - item[1].start):
        if section.artifact_id and (room := room - (section.end - section.start)) >= 0:
            shown[path] = section
    diff = b"".join([piece async for piece in patches.read_patch(run.journal, shown)])
    if await offload(shows_secret, diff, run.journal.masker):
        return ""
    return diff.decode(errors="replace").strip()
