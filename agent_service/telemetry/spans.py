"""The spans of a task and of its tool calls, by OpenTelemetry's GenAI conventions."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from prometheus_client import Histogram

from agent_service.interruptions import Waiting
from agent_service.telemetry.metrics import SECONDS_BUCKETS
from agent_service.text import MAX_OUTPUT_CHARS, head_and_tail, valid_text
from workcell._common.tracing import mark_failed, span
from workcell._server.masking import Masker
from workcell._server.metrics import OTHER, BoundedLabel

AGENT_NAME = "workcell"

_TOOL_SECONDS = Histogram(
    "workcell_tool_call_seconds", "Tool calls.", ["tool", "outcome"], buckets=SECONDS_BUCKETS
)
_tool_label = BoundedLabel()

content_masker: ContextVar[Masker | None] = ContextVar("content_masker", default=None)
"""The running task's masker, if the operator wants text in the traces."""


@contextmanager
def task_span(
    task_id: str,
    tenant: str,
    model: str,
    parent: dict[str, str],
    tokens: Callable[[], tuple[int, int]],
) -> Iterator[Any]:
    """One worker's run. `tokens` gives the task's prompt and completion tokens so far."""
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": AGENT_NAME,
        "gen_ai.agent.name": AGENT_NAME,
        "gen_ai.conversation.id": task_id,
        "gen_ai.request.model": model,
        "workcell.task_id": task_id,
        "workcell.tenant": tenant,
    }
    before = tokens()
    with span(f"invoke_agent {AGENT_NAME}", attributes, parent=parent) as traced:
        try:
            yield traced
        except Exception as error:
            mark_failed(traced, error)
            raise
        finally:
            if traced:
                traced.set_attribute("gen_ai.usage.input_tokens", tokens()[0] - before[0])
                traced.set_attribute("gen_ai.usage.output_tokens", tokens()[1] - before[1])


@contextmanager
def tool_span(
    name: str | None, call_id: str, arguments: dict[str, Any], is_client_tool: bool
) -> Iterator[Callable[[str], None]]:
    """Gives the function that records the output. `name` is None if the model made it up."""
    name = name or OTHER
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call_id,
    }
    started, outcome = time.monotonic(), "cancelled"
    with span(f"execute_tool {name}", attributes) as traced:
        masker = traced and content_masker.get()

        def record(output: str) -> None:
            if traced and masker:
                text = head_and_tail(masker.text(valid_text(output)), MAX_OUTPUT_CHARS)
                traced.set_attribute("gen_ai.tool.call.result", text)

        if traced and masker:
            traced.set_attribute("gen_ai.tool.call.arguments", json.dumps(masker.json(arguments)))
        try:
            yield record
            outcome = "ok"
        except Waiting:
            outcome = "waiting"
            raise
        except Exception as error:
            outcome = "failed"
            mark_failed(traced, error)
            raise
        finally:
            label = "client_tool" if is_client_tool else _tool_label(name)
            _TOOL_SECONDS.labels(label, outcome).observe(time.monotonic() - started)
