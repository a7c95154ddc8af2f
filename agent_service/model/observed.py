"""A span and metrics for each request to a model, by OpenTelemetry's GenAI conventions."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import Gauge, Histogram

from agent_service.model.breaker import Breaker
from agent_service.model.endpoint import Endpoint
from agent_service.model.health import RecentCalls
from agent_service.model.protocol import (
    Message,
    Model,
    ModelError,
    ModelEvent,
    ModelRequest,
    Reply,
    ToolMessage,
    UserMessage,
)
from agent_service.telemetry.metrics import SECONDS_BUCKETS, model_label
from agent_service.telemetry.spans import content_masker
from workcell._common.tracing import mark_failed, span

_SECONDS = Histogram(
    "workcell_model_call_seconds",
    "Requests to models.",
    ["model", "outcome"],
    buckets=SECONDS_BUCKETS,
)
_BREAKER = Gauge("workcell_breaker_open", "1 while tasks are kept from the model.", ["model"])


@dataclass(frozen=True)
class Observed:
    inner: Model
    endpoint: Endpoint
    breaker: Breaker
    recent: RecentCalls

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        model, started, outcome = model_label(request.model), time.monotonic(), "cancelled"
        reason = ""
        _BREAKER.labels(model).set_function(lambda: self.breaker.is_open(""))
        # Not the current span: between events, this task runs its reader's code.
        with span(f"chat {request.model}", self._about(request), "CLIENT", current=False) as traced:
            try:
                async with aclosing(self.inner.stream(request)) as events:
                    async for event in events:
                        if isinstance(event, Reply):
                            outcome = "ok"
                            if traced and traced.is_recording():
                                traced.set_attributes(_about_reply(request, event))
                        yield event
            except ModelError as error:
                outcome, reason = "failed", error.reason
                mark_failed(traced, error)
                raise
            finally:
                seconds = time.monotonic() - started
                _SECONDS.labels(model, outcome).observe(seconds)
                if outcome != "cancelled":
                    self.recent.note(request.model, self.breaker, seconds, reason)

    def _about(self, request: ModelRequest) -> dict[str, Any]:
        dialect = self.endpoint.dialect
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai" if dialect == "compatible" else dialect,
            "gen_ai.conversation.id": request.session_id,
            "gen_ai.request.model": request.model,
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.request.temperature": request.temperature,
            "gen_ai.request.stream": True,
            "server.address": urlsplit(self.endpoint.base_url).hostname,
        }
        return {name: value for name, value in attributes.items() if value is not None}


def _about_reply(request: ModelRequest, reply: Reply) -> dict[str, Any]:
    usage, message = reply.usage, reply.message
    finish = "length" if reply.truncated else "tool_call" if message.calls else "stop"
    attributes: dict[str, Any] = {
        "gen_ai.response.model": message.model,
        "gen_ai.response.finish_reasons": [finish],
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
    }
    if usage.cost_usd is not None:
        attributes["workcell.cost_usd"] = usage.cost_usd
    if masker := content_masker.get():
        content = {
            "gen_ai.system_instructions": [{"type": "text", "content": request.system}],
            "gen_ai.input.messages": [_message(each) for each in request.messages],
            "gen_ai.output.messages": [_message(message) | {"finish_reason": finish}],
        }
        attributes |= {name: json.dumps(masker.json(value)) for name, value in content.items()}
    return attributes


def _message(message: Message) -> dict[str, Any]:
    """Never the reasoning, nor images."""
    if isinstance(message, ToolMessage):
        result = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [result]}
    parts: list[Any] = [{"type": "text", "content": message.text}] if message.text else []
    if isinstance(message, UserMessage):
        return {"role": "user", "parts": parts}
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.calls
    ]
    return {"role": "assistant", "parts": parts}
