"""Runs a turn's tool calls. Whatever goes wrong in one becomes its result."""

import asyncio
import time
from itertools import groupby

import structlog

from agent_service.interruptions import Interruption, Waiting
from agent_service.journal.conversation import Call, Conversation
from agent_service.journal.metadata import EventMetadata
from agent_service.journal.spending import usage_to_proto
from agent_service.model.protocol import ToolMessage
from agent_service.model.stored import encode
from agent_service.proto_values import duration
from agent_service.runner.run import Run
from agent_service.telemetry.spans import observed_call
from agent_service.text import MAX_OUTPUT_CHARS, head_and_tail, valid_text
from agent_service.tools.permissions.rules import decide
from agent_service.tools.tool import Effect, Output, Tool, ToolContext, ToolError
from workcell._server.offloading import offload, offload_if_long
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError

MAX_PARALLEL_CALLS = 8

log = structlog.get_logger()


async def run_calls(run: Run, conversation: Conversation) -> None:
    """Neighbouring calls that only read run together, and the others one at a time."""

    def only_reads(call: Call) -> bool:
        tool = run.offered_to(conversation).get(call.request.name)
        return tool is not None and tool.only_reads(call.request.arguments)

    uses = [ToolContext(run, conversation, call) for call in conversation.calls if not call.result]
    for together, group in groupby(uses, lambda use: only_reads(use.call)):
        neighbours = list(group)
        if together and len(neighbours) > 1:
            await _run_together(neighbours)
        else:
            for use in neighbours:
                await _run_call(use)


async def _run_together(uses: list[ToolContext]) -> None:
    places = asyncio.Semaphore(MAX_PARALLEL_CALLS)
    waits: list[Waiting] = []

    async def run_one(use: ToolContext) -> None:
        try:
            async with places:
                await _run_call(use)
        except Waiting as wait:  # the others may still finish
            waits.append(wait)

    try:
        async with asyncio.TaskGroup() as group:
            for use in uses:
                group.create_task(run_one(use))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    if waits:
        raise min(waits, key=lambda wait: wait.expires)


async def _run_call(use: ToolContext) -> None:
    run, call = use.run, use.call
    tool = run.offered_to(use.conversation).get(call.request.name)
    # An announced call may be under way, and its changes must not pass for an earlier step's.
    if tool and tool.effect is Effect.CHANGES_SANDBOX and not call.announced:
        await run.workspace.save_if_possible()
    await _announce(use, tool)
    started = time.monotonic()
    output, error = Output(""), ""
    try:
        output = await observed_call(use, tool)
    except Interruption:
        raise
    except (ToolError, WorkcellError) as failure:
        error = str(failure) or "The tool failed."
    except Exception as failure:
        log.exception("tool_crashed", tool=call.request.name)
        error = f"The tool failed unexpectedly ({type(failure).__name__})."
    await record_result(use, output, error, time.monotonic() - started)


async def _announce(use: ToolContext, tool: Tool | None) -> None:
    if not (call := use.call).announced:
        decision = await offload(decide, use, tool, call.request.arguments)
        announcement = pb.ToolCall(
            call_id=call.id,
            name=call.request.name,
            input=call.input,
            step=call.step,
            decision=decision.action,
            decided_by=decision.reason,
        )
        await use.append(pb.Event(tool_call=announcement))


async def record_result(use: ToolContext, output: Output, error: str, seconds: float) -> None:
    journal, call = use.run.journal, use.call
    # Masked before it is clipped, or a cut could leave half of a secret behind.
    text, error = [
        await offload_if_long(journal.masker.text, valid_text(part))
        for part in (output.text, error)
    ]
    long = len(text) > MAX_OUTPUT_CHARS
    artifact_id = await journal.keep(text.encode()) if long or output.keep else ""
    if long:
        hint = f'read_file with the path "{artifact_id}" pages through all of it'
        text = head_and_tail(text, MAX_OUTPUT_CHARS // 2, hint)
    result = pb.ToolResult(
        call_id=call.id,
        name=call.request.name,
        output=text,
        error=head_and_tail(error, MAX_OUTPUT_CHARS // 2),
        duration=duration(seconds),
        artifact_id=artifact_id,
        usage=usage_to_proto(use.spent) if use.spent else None,
    )
    detail = EventMetadata(
        changed_paths=use.changed_paths, gave_up=journal.masker.text(valid_text(use.gave_up))
    )
    if output.images:
        detail.message = encode(ToolMessage(call.request.id, text, output.images))
    await use.append(pb.Event(tool_result=result), detail)
