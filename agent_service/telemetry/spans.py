"""The spans of a task and of its tool calls, by OpenTelemetry's GenAI conventions."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import Histogram

from agent_service.interruptions import Waiting
from agent_service.model.observed import content_masker
from agent_service.runner.guards import guarded
from agent_service.runner.run import Run
from agent_service.telemetry.metrics import SECONDS_BUCKETS
from agent_service.text import MAX_OUTPUT_CHARS, head_and_tail, valid_text
from agent_service.tools.tool import Output, Tool, ToolContext
from workcell._common.tracing import mark_failed, span
from workcell._server.metrics import OTHER, BoundedLabel

AGENT_NAME = "workcell"

_TOOL_SECONDS = Histogram(
    "workcell_tool_call_seconds", "Tool calls.", ["tool", "outcome"], buckets=SECONDS_BUCKETS
)
_tool_label = BoundedLabel()


@contextmanager
def task_span(run: Run) -> Iterator[Any]:
    """One worker's run. The journal names its parent, so a wait or a restart keeps the trace."""
    claim, state = run.journal.claim, run.state
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": AGENT_NAME,
        "gen_ai.agent.name": AGENT_NAME,
        "gen_ai.conversation.id": claim.task_id,
        "gen_ai.request.model": run.request.model.primary or run.services.models.primary,
        "workcell.task_id": claim.task_id,
        "workcell.tenant": claim.tenant,
    }
    content_masker.set(run.journal.masker if run.services.settings.trace_content else None)
    before = state.spending.total
    with span(f"invoke_agent {AGENT_NAME}", attributes, parent=state.origin.trace) as traced:
        try:
            yield traced
        except Exception as error:
            mark_failed(traced, error)
            raise
        finally:
            if traced:
                after = state.spending.total
                prompt = after.prompt_tokens - before.prompt_tokens
                completion = after.completion_tokens - before.completion_tokens
                traced.set_attribute("gen_ai.usage.input_tokens", prompt)
                traced.set_attribute("gen_ai.usage.output_tokens", completion)


async def observed_call(use: ToolContext, tool: Tool | None) -> Output:
    """Runs a call through its guards, inside a span."""
    name = tool.name if tool else OTHER  # a name that the model made up may be any text
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": use.call.id,
    }
    started, outcome = time.monotonic(), "cancelled"
    with span(f"execute_tool {name}", attributes) as traced:
        masker = traced and content_masker.get()
        if traced and masker:
            arguments = json.dumps(masker.json(use.call.request.arguments))
            traced.set_attribute("gen_ai.tool.call.arguments", arguments)
        try:
            output = await guarded(use, tool)
            outcome = "ok"
        except Waiting:
            outcome = "waiting"
            raise
        except Exception as error:
            outcome = "failed"
            mark_failed(traced, error)
            raise
        finally:
            is_callers = any(each.name == name for each in use.run.request.client_tools)
            label = "client_tool" if is_callers else _tool_label(name)
            _TOOL_SECONDS.labels(label, outcome).observe(time.monotonic() - started)
        if traced and masker:
            text = head_and_tail(masker.text(valid_text(output.text)), MAX_OUTPUT_CHARS)
            traced.set_attribute("gen_ai.tool.call.result", text)
        return output
