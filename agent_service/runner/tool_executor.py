"""Runs a turn's tool calls, each past its guards. Whatever goes wrong in one becomes its result."""

import asyncio
import json
import time
from dataclasses import dataclass, replace
from itertools import groupby

from agent_service.interruptions import Interruption, Waiting
from agent_service.journal.conversation import CallState, Conversation
from agent_service.journal.journal import Journal
from agent_service.journal.metadata import EventMetadata, Json
from agent_service.journal.spending import usage_to_proto
from agent_service.model.protocol import ToolMessage, Usage
from agent_service.model.stored import encode
from agent_service.proto_values import duration
from agent_service.runner.announcements import announce
from agent_service.runner.run import Run
from agent_service.telemetry.spans import tool_span
from agent_service.text import MAX_OUTPUT_CHARS, head_and_tail, valid_text
from agent_service.tools.context import Delegate, ToolContext
from agent_service.tools.tool import Effect, Output, Tool, ToolError
from agent_service.verification.protection import refusal_of, revert_protected
from workcell._server.logs import log
from workcell._server.offloading import offload_if_long
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError

MAX_PARALLEL_CALLS = 8


@dataclass(frozen=True)
class ToolExecutor:
    run: Run
    conversation: Conversation
    delegate: Delegate

    async def run_calls(self) -> None:
        """Adjacent calls that only read run together, and the others one at a time."""
        pending = [call for call in self.conversation.calls if not call.result]
        for together, group in groupby(pending, self._only_reads):
            calls = list(group)
            if together and len(calls) > 1:
                await self._run_together(calls)
            else:
                for call in calls:
                    await self._run_call(call)

    def _tool_of(self, call: CallState) -> Tool | None:
        return self.run.offered_to(self.conversation).get(call.request.name)

    def _only_reads(self, call: CallState) -> bool:
        tool = self._tool_of(call)
        return tool is not None and tool.only_reads(call.request.arguments)

    async def _run_together(self, calls: list[CallState]) -> None:
        slots = asyncio.Semaphore(MAX_PARALLEL_CALLS)
        waits: list[Waiting] = []

        async def run_one(call: CallState) -> None:
            try:
                async with slots:
                    await self._run_call(call)
            except Waiting as wait:  # the others may still finish
                waits.append(wait)

        try:
            async with asyncio.TaskGroup() as group:
                for call in calls:
                    group.create_task(run_one(call))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        if waits:
            raise min(waits, key=lambda wait: wait.expires)

    async def _run_call(self, call: CallState) -> None:
        run, conversation, tool = self.run, self.conversation, self._tool_of(call)
        if not call.announced:
            await announce(run, conversation, call)
        context = ToolContext(
            call, conversation, run.workspace, run.inbox, run.policy, self.delegate
        )
        is_client = any(each.name == call.request.name for each in run.request.client_tools)
        started, output, error = time.monotonic(), Output(""), ""
        try:
            with tool_span(
                tool.name if tool else None, call.id, call.request.arguments, is_client
            ) as record:
                output = await self._guard_and_run(context, call, tool)
                record(output.text)
        except Interruption:
            raise
        except (ToolError, WorkcellError) as failure:
            error = str(failure) or "The tool failed."
        except Exception as failure:
            log.exception("tool_crashed", tool=call.request.name)
            error = f"The tool failed unexpectedly ({type(failure).__name__})."
        seconds = time.monotonic() - started
        outcome = Outcome(output, error, context.changed_paths, seconds, context.spent)
        await record_result(run.journal, conversation, call, outcome)

    async def _guard_and_run(
        self, context: ToolContext, call: CallState, tool: Tool | None
    ) -> Output:
        run, announced = self.run, call.announced
        assert announced
        if not tool:
            offered = ", ".join(run.offered_to(self.conversation)) or "none"
            raise ToolError(f"There is no tool {call.request.name[:80]!r}. Your tools: {offered}.")
        if call.request.problem:
            raise ToolError(call.request.problem)
        if announced.decision == pb.PERMISSION_ACTION_DENY:
            raise ToolError(f"This call is not permitted: {announced.decided_by}.")
        arguments = await tool.parse(call.request.arguments)
        protects = tool.effect is Effect.CHANGES_SANDBOX and run.request.protected_paths
        if protects and "path" in arguments and (why := refusal_of(run.request, arguments["path"])):
            raise ToolError(why)
        if announced.decision == pb.PERMISSION_ACTION_ASK:
            await _get_approval(context, call, tool, arguments)
        if tool.effect is Effect.OUTSIDE and call.released_at <= run.journal.resumed_at:
            raise ToolError(
                "The service restarted during this call, so its outcome is unknown, and it was not "
                "repeated. Find out whether it took effect before you call it again."
            )
        output = await tool.run(context, **arguments)
        output = Output(output) if isinstance(output, str) else output
        if protects and context.changed_paths is not None:
            note = await revert_protected(run.workspace, context.key)
            return replace(output, text=f"{output.text}\n{note}") if note else output
        return output


async def _get_approval(context: ToolContext, call: CallState, tool: Tool, arguments: Json) -> None:
    async def describe() -> pb.InputNeeded:
        if tool.preview:
            preview = await tool.preview(context, **arguments)
        else:
            preview = json.dumps(call.request.arguments, indent=2, ensure_ascii=False)
        return pb.InputNeeded(
            preview=await offload_if_long(context.masker.text, valid_text(preview))
        )

    answer = await context.ask(pb.INPUT_KIND_APPROVAL, describe)
    if not answer.approve:
        raise ToolError(f"The call was denied, and did not run. {answer.deny}".strip())


@dataclass(frozen=True)
class Outcome:
    output: Output
    error: str
    changed_paths: list[str] | None
    seconds: float = 0
    spent: Usage | None = None


async def record_result(
    journal: Journal, conversation: Conversation, call: CallState, outcome: Outcome
) -> None:
    output = outcome.output
    # Masked before it is clipped, or a cut could leave half of a secret behind.
    text, error, gave_up, diff = [
        await offload_if_long(journal.masker.text, valid_text(part))
        for part in (output.text, outcome.error, output.gave_up, output.diff)
    ]
    long = len(text) > MAX_OUTPUT_CHARS
    artifact_id = await journal.store_artifact(text.encode()) if long or output.keep else ""
    if long:
        hint = f'read_file with the path "{artifact_id}" pages through all of it'
        text = head_and_tail(text, MAX_OUTPUT_CHARS // 2, hint)
    result = pb.ToolResult(
        call_id=call.id,
        name=call.request.name,
        output=text,
        error=head_and_tail(error, MAX_OUTPUT_CHARS // 2),
        duration=duration(outcome.seconds),
        artifact_id=artifact_id,
        usage=usage_to_proto(outcome.spent) if outcome.spent else None,
        diff=diff,
    )
    metadata = EventMetadata(
        changed_paths=outcome.changed_paths,
        gave_up=gave_up,
        command=output.command,
        plans=list(output.plans),
    )
    if output.images:
        metadata.message = encode(ToolMessage(call.request.id, text, output.images))
    await journal.append(pb.Event(tool_result=result, parent_call_id=conversation.id), metadata)
