"""Ends a task: stops what still runs, and writes the result."""

import asyncio
import time
from contextlib import suppress

from agent_service.journal.spending import usage_to_proto
from agent_service.journal.state import BASELINE
from agent_service.journal.trials import Trial
from agent_service.memory.recording import recording
from agent_service.proto_values import to_value
from agent_service.runner.run import Run
from agent_service.runner.tool_executor import record_result
from agent_service.schemas import parse_json_answer
from agent_service.store.events import Ending
from agent_service.text import valid_text
from agent_service.tools.tool import Output, ToolContext
from agent_service.workspace.patches import publish, withheld, without
from agent_service.workspace.sandbox_connection import SandboxLostError
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError

CANCELLED = "CANCELLED"
# A sandbox service that is away must not hold up the end for long. The stored steps remain.
WIND_DOWN_SECONDS = 20.0


async def succeed(run: Run, answer: str) -> None:
    """Raises `UnreadInboxError`, and leaves the task open, if a caller has just written to it."""
    read = len(run.inbox.letters)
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
    await run.journal.settled()
    with suppress(TimeoutError, SandboxLostError, WorkcellError):
        async with asyncio.timeout(WIND_DOWN_SECONDS):
            await run.provisioner.settled()
            if sandbox := run.workspace.current():
                await sandbox.kill_commands()
            await _close_open_calls(run)
            await run.workspace.save_if_possible(everything=True)
    await run.journal.settled()
    await _close_open_calls(run)
    result = await _result(run, pb.TASK_STATUS_CANCELLED if cancelled else pb.TASK_STATUS_FAILED)
    result.error.reason, result.error.message = error.reason, valid_text(error.message)
    result.output = run.state.main.answer or ""
    if run.request.continue_task_id and run.workspace.current():
        with suppress(TimeoutError, SandboxLostError, WorkcellError):
            await asyncio.wait_for(_add_turn_patch(run, result), WIND_DOWN_SECONDS)
    await _finish(run, result, inbox_read=None)


async def _close_open_calls(run: Run) -> None:
    """Every `tool_call` event gets its `tool_result`: sub-agents' first."""
    for conversation in reversed(run.state.conversations.values()):
        for call in conversation.calls:
            if call.announced and not call.result:
                ran = "It may have had some of its effect." if call.released_at else ""
                error = f"The task stopped before this call finished. {ran}".strip()
                use = ToolContext(run, conversation, call, changed_paths=[])
                await record_result(use, Output(""), error, 0)


async def _result(run: Run, status: pb.TaskStatus.ValueType) -> pb.Result:
    state, spending = run.state, run.state.spending
    patch = await publish(run.journal, without(state.files, withheld(run.request, state.files)))
    patch.excluded_paths.extend(run.workspace.excluded_paths)
    trial = state.trials.get(state.trial) or Trial()
    return pb.Result(
        status=status,
        trace=state.trace.values(),
        usage=usage_to_proto(spending.total),
        usage_by_tool={name: usage_to_proto(usage) for name, usage in spending.by_tool.items()},
        steps=spending.steps,
        patch=patch,
        checks=trial.results(list(run.request.checks), state.trials[BASELINE]),
        changed_tests=trial.judgement.changed_tests,
    )


async def _add_turn_patch(run: Run, result: pb.Result) -> None:
    origin, files = run.state.origin, run.state.files
    change = await run.workspace.between(
        without(origin.files, origin.withheld), without(files, withheld(run.request, files))
    )
    result.turn_patch.CopyFrom(await publish(run.journal, change))


async def _finish(run: Run, result: pb.Result, inbox_read: int | None) -> None:
    sandbox, services = run.workspace.current(), run.services
    keep_until = time.time() + services.settings.keep_sandbox_seconds
    also = await recording(run, result)
    ending = Ending(inbox_read, sandbox.ref.id if sandbox else "", keep_until, also)
    await run.journal.append(pb.Event(finished=pb.Finished(result=result)), ending=ending)
    services.janitor.wake()
