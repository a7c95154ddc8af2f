"""A turn in OpenRouter's wire format."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from workcell.testing.script import Fault, Json, ListedModel, Turn
from workcell.testing.strict import CHARACTERS_PER_TOKEN, sign

PIECE_CHARACTERS = 16
MAX_PIECES = 200


def listing(model: ListedModel) -> Json:
    # OpenRouter lists -1 where it can't say the price beforehand.
    prompt, completion = [f"{usd / 1e6:.12f}" for usd in model.prices or ()] or ["-1", "-1"]
    return {
        "id": model.id,
        "canonical_slug": model.id,
        "name": model.id,
        "context_length": model.window,
        "architecture": {"input_modalities": ["text", "image"] if model.sees_images else ["text"]},
        "pricing": {"prompt": prompt, "completion": completion},
        "top_provider": {"context_length": model.window, "max_completion_tokens": None},
        "supported_parameters": ["max_tokens", "reasoning", "temperature", "tools"],
    }


def error_of(fault: Fault) -> Json:
    metadata = {"metadata": fault.metadata} if fault.metadata else {}
    return {"error": {"code": fault.status or 502, "message": fault.message, **metadata}}


class Completion:
    def __init__(self, turn: Turn, body: Json, model: ListedModel, prompt_tokens: int) -> None:
        self._turn = turn
        self._head = {
            "id": f"gen-{secrets.token_hex(8)}",
            "provider": "Scripted",
            "model": model.id,
            "created": int(time.time()),
        }
        self._signature = sign(body, turn.reasoning) if turn.reasoning else ""
        self._calls: list[Json] = [
            {
                "id": call.id or f"call_{_call_id(body, index)}",
                "type": "function",
                "function": {"name": call.name, "arguments": _as_text(call.arguments)},
            }
            for index, call in enumerate(turn.tool_calls)
        ]
        self._finish = turn.finish_reason or ("tool_calls" if self._calls else "stop")
        written = len(turn.text + turn.reasoning)
        written += sum(len(call["function"]["arguments"]) for call in self._calls)
        counts = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": written // CHARACTERS_PER_TOKEN + 1,
        }
        self._usage = _usage(counts | turn.usage, model)

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": self._turn.text or None}
        if self._calls:
            message["tool_calls"] = self._calls
        if reasoning := self._turn.reasoning:
            details = [_reasoning(text=reasoning, signature=self._signature)]
            message |= {"reasoning": reasoning, "reasoning_details": details}
        choices = [{"index": 0, "message": message, "finish_reason": self._finish}]
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage}

    def deltas(self) -> Iterator[Json]:
        yield self._chunk(role="assistant")
        for piece in _pieces(self._turn.reasoning):
            yield self._chunk(reasoning=piece, reasoning_details=[_reasoning(text=piece)])
        if self._signature:
            yield self._chunk(reasoning_details=[_reasoning(signature=self._signature)])
        for piece in _pieces(self._turn.text):
            yield self._chunk(content=piece)
        for index, call in enumerate(self._calls):
            opening = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
            yield self._chunk(content=None, tool_calls=[opening])
            for piece in _pieces(call["function"]["arguments"]):
                fragment = {"index": index, "function": {"arguments": piece}}
                yield self._chunk(content=None, tool_calls=[fragment])

    def ending(self) -> list[Json]:
        return [self._chunk(self._finish), self._chunk(self._finish) | {"usage": self._usage}]

    def failure(self, fault: Fault) -> Json:
        return self._chunk("error") | error_of(fault) | {"usage": fault.usage}

    def _chunk(self, finish: str | None = None, **delta: Any) -> Json:
        choice = {
            "index": 0,
            "delta": {"content": "", **delta},
            "finish_reason": finish,
            "native_finish_reason": finish,
        }
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}


def _call_id(body: Json, index: int) -> str:
    """The same for a repeated request, and new for each turn."""
    position = [len(body["messages"]), body["messages"][-3:], index]
    return hashlib.sha256(json.dumps(position).encode()).hexdigest()[:24]


def _usage(given: Json, model: ListedModel) -> Json:
    prompt, completion = given["prompt_tokens"], given["completion_tokens"]
    prices = model.prices
    return {
        "total_tokens": prompt + completion,
        "cost": (prompt * prices[0] + completion * prices[1]) / 1e6 if prices else None,
        "prompt_tokens_details": {"cached_tokens": given.pop("cached_tokens", 0)},
        **given,
    }


def _reasoning(**fields: str) -> Json:
    return {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0, **fields}


def _as_text(arguments: Json | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _pieces(text: str) -> list[str]:
    size = max(PIECE_CHARACTERS, len(text) // MAX_PIECES)
    return [text[start : start + size] for start in range(0, len(text), size)]
