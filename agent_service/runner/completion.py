"""Ends a task: reviews the answer, stops what still runs, and writes the result."""

import asyncio
import time
from contextlib import suppress

from google.protobuf.message import DecodeError
from pydantic import ValidationError

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import stored
from agent_service.journal.metadata import EventMetadata, Topic
from agent_service.journal.spending import Spending, usage_from_proto, usage_to_proto
from agent_service.journal.state import BASELINE
from agent_service.journal.trials import Trial
from agent_service.memory.recording import FinishedTask, recording
from agent_service.proto_values import from_struct, model_in, to_value, usage_in
from agent_service.runner.run import Run, Services
from agent_service.runner.tool_executor import Outcome, record_result
from agent_service.schemas import parse_json_answer, violations
from agent_service.store.claims import TaskClaim
from agent_service.store.events import Ending
from agent_service.telemetry.metrics import observe
from agent_service.text import MAX_OUTPUT_CHARS, QUOTED_CHARS, head_and_tail, valid_text
from agent_service.tools.catalog import MEMORY_TOOLS
from agent_service.tools.tool import Output
from agent_service.verification.protection import MAX_NAMED_FILES, listed
from agent_service.verification.verdict import verify
from agent_service.workspace import conflicts, patches
from agent_service.workspace.sandbox_connection import SandboxLostError
from workcell._server.masking import MASK
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError

CANCELLED = "CANCELLED"
# A sandbox service that is away must not hold up the end for long. The stored steps remain.
WIND_DOWN_SECONDS = 20.0
PUSH_WIND_DOWN_SECONDS = 60.0
DEFAULT_CHECK_ROUNDS = 3
MAX_ANSWER_ROUNDS = 3
CHANGED_TEST_ROUNDS = 2
MAX_EXCLUDED_PATHS = 100
_PUSH_REFUSALS = ("PUBLISH_DENIED", "PUBLISH_REFUSED", "BRANCH_MOVED")
_KINDS_WITH_USAGE = ("model_turn", "model_retry", "compacted", "tool_result")


async def accepts(run: Run, answer: str) -> bool:
    request, state = run.request, run.state
    await run.workspace.save(everything=True)
    if state.needs_loss_notice(state.main):
        return False
    if state.main.truncated:
        problem = "The answer was cut off by the limit on tokens (model.max_tokens)."
        return await _send_back(run, "truncation", problem, "Give it whole, and more briefly.")
    if request.HasField("output_schema") and (problem := await _schema_problem(run, answer)):
        return await _send_back(run, "schema", problem, "Answer again, with only the JSON.")
    if large := patches.names(patches.too_large(state.files), MAX_NAMED_FILES):
        problem = (
            f"A step's changes may take {patches.MAX_STEP_BYTES >> 20} MiB in the patch. These "
            f"files did not fit: {', '.join(large)}."
        )
        return await _send_back(run, "size", problem, "Move the large ones to /tmp.")
    if overwritten := await patches.overwritten_secrets(run.journal, state.files):
        where = ", ".join(overwritten[:MAX_NAMED_FILES])
        problem = f"The changes put {MASK} in place of a secret's real value, in {where}."
        advice = (
            "That word is only how a secret is shown to you. Restore the real text from git or "
            "another copy, and then edit round it."
        )
        return await _send_back(run, "secret", problem, advice)
    if state.initial.may_have_conflicts and (
        left := await conflicts.unresolved(run.journal, state.files)
    ):
        problem = f"The merge into the new workspace has left conflicts in {listed(left)}."
        return await _send_back(run, "conflict", problem, conflicts.ADVICE)
    if (request.checks or request.protected_paths) and (objection := await verify(run.workspace)):
        return await _send_back(run, *objection)
    return True


async def _schema_problem(run: Run, answer: str) -> str:
    try:
        value = parse_json_answer(answer)
    except ValueError as error:
        return f"The answer is not JSON: {error}"
    found = await violations(from_struct(run.request.output_schema), value)
    return "The answer does not satisfy the schema:\n" + "\n".join(found) if found else ""


async def _send_back(run: Run, topic: Topic, problem: str, advice: str, remedy: str = "") -> bool:
    """Tells the agent, or fails once it has had its rounds."""
    sent = run.state.message_counts
    check_rounds = run.request.max_check_rounds or DEFAULT_CHECK_ROUNDS
    rounds, reason = {
        "truncation": (MAX_ANSWER_ROUNDS, "OUTPUT_TRUNCATED"),
        "schema": (MAX_ANSWER_ROUNDS, "INVALID_OUTPUT"),
        "size": (MAX_ANSWER_ROUNDS, "PATCH_TOO_LARGE"),
        "secret": (MAX_ANSWER_ROUNDS, "SECRET_OVERWRITTEN"),
        "conflict": (MAX_ANSWER_ROUNDS, "UNRESOLVED_CONFLICTS"),
        "checks": (check_rounds - sent["tests"], "CHECKS_FAILED"),
        "tests": (min(CHANGED_TEST_ROUNDS, check_rounds - sent["checks"]), "TESTS_CHANGED"),
    }[topic]
    if sent[topic] + 1 >= rounds:
        raise TaskFailedError(reason, f"{head_and_tail(problem, QUOTED_CHARS)}\n{remedy}".strip())
    text = f"{head_and_tail(problem, MAX_OUTPUT_CHARS)}\n\n{advice}"
    await run.journal.add_message("", text, EventMetadata(topic=topic))
    return False


async def succeed(run: Run, answer: str) -> None:
    """Raises `UnreadInboxError`, and leaves the task open, if a caller has just written to it."""
    read = len(run.inbox.messages)

    async def has_no_news() -> bool:
        await run.inbox.refresh()
        return len(run.inbox.messages) == read

    if run.request.HasField("publish"):
        await run.publisher.publish(may_begin=has_no_news)
    result = await _result(run, pb.TASK_STATUS_SUCCEEDED)
    result.output, result.verified = answer, bool(run.request.checks and result.patch.size_bytes)
    if run.request.checks and not result.verified:
        result.unverified_reason = "Nothing changed, so the checks say nothing of the agent's work."
    if run.request.HasField("output_schema"):
        result.structured_output.CopyFrom(to_value(parse_json_answer(answer)))
    if run.request.continue_task_id:
        await _add_turn_patch(run, result)
    await _finish(run, result, inbox_read=read)


async def fail(run: Run, error: WorkcellError) -> None:
    cancelled = error.reason == CANCELLED
    await run.workspace.stop_saving()
    await run.journal.flush()
    doubt = "" if error.reason in _PUSH_REFUSALS else await _finish_push(run)
    await wind_down(run)
    result = await _result(run, pb.TASK_STATUS_CANCELLED if cancelled else pb.TASK_STATUS_FAILED)
    result.error.reason, result.error.message = error.reason, valid_text(error.message + doubt)
    result.output = run.state.main.answer or ""
    # A branch that failed before the others gave up its sandbox, which is quick to rebuild.
    if run.request.continue_task_id and (run.workspace.current() or run.state.branch):
        with suppress(TimeoutError, SandboxLostError, WorkcellError):
            async with asyncio.timeout(WIND_DOWN_SECONDS):
                await _add_turn_patch(run, result)
    await _finish(run, result, inbox_read=None)


async def wind_down(run: Run) -> None:
    """Kills its commands, closes its calls, and stores its changes so far."""
    with suppress(TimeoutError, SandboxLostError, WorkcellError):
        async with asyncio.timeout(WIND_DOWN_SECONDS):
            await run.workspace.provisioner.settled()
            if sandbox := run.workspace.current():
                await sandbox.kill_commands()
            await _close_open_calls(run)
            await run.workspace.save_if_possible(everything=True)
    await run.journal.flush()
    await _close_open_calls(run)


async def _finish_push(run: Run) -> str:
    """A push can't be called back, so the result waits for it, or says that it is in doubt."""
    with suppress(TimeoutError, SandboxLostError, WorkcellError):
        async with asyncio.timeout(PUSH_WIND_DOWN_SECONDS):
            await run.publisher.finish_push()
    await run.journal.flush()
    if not (planned := run.state.pending_push):
        return ""
    return f" The push of {planned.id} had begun, and may have arrived. Look at the branch."


async def _close_open_calls(run: Run) -> None:
    """Every `tool_call` event gets its `tool_result`: sub-agents' first."""
    for conversation in reversed(run.state.conversations.values()):
        for call in conversation.calls:
            if call.announced and not call.result:
                may_have_run = call.released_at and not run.inbox.is_denied(call)
                ran = "It may have had some of its effect." if may_have_run else ""
                what = "branch" if run.journal.branch else "task"
                error = f"The {what} stopped before this call finished. {ran}".strip()
                outcome = Outcome(Output(""), error, changed_paths=[])
                await record_result(run.journal, conversation, call, outcome)


async def _result(run: Run, status: pb.TaskStatus.ValueType) -> pb.Result:
    state, spending = run.state, run.state.spending
    patch = await patches.publish(run.journal, patches.deliverable(run.request, state.files))
    withheld = patches.names(patches.withheld(run.request, state.files), MAX_EXCLUDED_PATHS)
    patch.excluded_paths.extend([*withheld, *run.workspace.excluded_paths][:MAX_EXCLUDED_PATHS])
    trial = state.trials.get(state.trial) or Trial()
    return pb.Result(
        status=status,
        trace=state.trace.values(),
        usage=usage_to_proto(spending.total),
        usage_by_tool={name: usage_to_proto(usage) for name, usage in spending.by_tool.items()},
        usage_by_model={name: usage_to_proto(usage) for name, usage in spending.by_model.items()},
        branches=state.branches.values(),
        steps=spending.steps,
        patch=patch,
        checks=trial.results(list(run.request.checks), state.trials[BASELINE]),
        changed_tests=trial.judgement.changed_tests,
        published=state.published,
    )


async def _add_turn_patch(run: Run, result: pb.Result) -> None:
    initial, files = run.state.initial, run.state.files
    change = await run.workspace.between(
        patches.without(initial.files, initial.withheld), patches.deliverable(run.request, files)
    )
    result.turn_patch.CopyFrom(await patches.publish(run.journal, change))


async def _finish(run: Run, result: pb.Result, inbox_read: int | None) -> None:
    sandbox, services = run.workspace.current(), run.services
    keep_until = time.time() + services.settings.keep_sandbox_seconds
    task = FinishedTask(run.request, run.state, run.inbox, result, [t.name for t in MEMORY_TOOLS])
    also = await recording(services.store.memories, run.journal, task)
    ending = Ending(inbox_read, sandbox.ref.id if sandbox else "", keep_until, also)
    await run.journal.append(pb.Event(finished=pb.Finished(result=result)), ending=ending)
    services.janitor.wake(run.journal.claim.task_id)


def cause_of(error: Exception) -> str:
    """Other errors' messages may quote stored text, which can't be masked without the request."""
    if isinstance(error, WorkcellError):
        return error.message
    if isinstance(error, DecodeError | ValidationError):
        return f"Its stored request or journal is damaged ({type(error).__name__})."
    return f"The service's log has the cause ({type(error).__name__})."


async def abort(services: Services, claim: TaskClaim, reason: str, message: str) -> None:
    """For a task whose request or state can't be read, so the result has no trace and no patch."""
    store = services.store
    task = await store.tasks.get(claim.tenant, claim.task_id)
    if task.finished_at:
        return
    result = pb.Result(status=pb.TASK_STATUS_FAILED)
    if await store.inboxes.is_cancelled(claim.task_id):
        result.status, reason = pb.TASK_STATUS_CANCELLED, CANCELLED
    result.error.reason, result.error.message = reason, services.masker.text(valid_text(message))
    with suppress(DecodeError):
        spending = Spending()
        for spent in await store.events.of_kinds(claim.task_id, _KINDS_WITH_USAGE):
            result.steps = max(result.steps, spent.model_turn.step)
            if usage := usage_in(spent):
                spending.add(usage_from_proto(usage), model=model_in(spent))
        for model, share in spending.by_model.items():
            result.usage_by_model[model].CopyFrom(usage_to_proto(share))
        result.usage.CopyFrom(usage_to_proto(spending.total))
    event = pb.Event(
        task_id=claim.task_id,
        sequence=task.last_sequence + 1,
        finished=pb.Finished(result=result),
    )
    event.time.GetCurrentTime()
    await store.events.append(claim, stored(event, EventMetadata()), Ending(None, "", 0))
    services.hub.publish(event, after=task.last_sequence)
    observe(event, 0)
    services.janitor.wake(claim.task_id)
