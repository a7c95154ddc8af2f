"""Estimates of tokens, for text that no provider has counted yet. They err on the high side."""

import json
from collections.abc import Iterable

from agent_service.model.protocol import AssistantMessage, Message, ModelRequest

BYTES_PER_TOKEN = 3.5
TOKENS_PER_MESSAGE = 8
TOKENS_PER_IMAGE = 1600


def estimate_text(text: str) -> int:
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return int(size / BYTES_PER_TOKEN) + 1


def estimate_tokens(messages: Iterable[Message]) -> int:
    total = 0
    for message in messages:
        total += TOKENS_PER_MESSAGE + estimate_text(message.text)
        if isinstance(message, AssistantMessage):
            for call in message.calls:
                arguments = json.dumps(call.arguments, ensure_ascii=False)
                total += TOKENS_PER_MESSAGE + estimate_text(call.name + arguments)
        else:
            total += TOKENS_PER_IMAGE * len(message.images)
    return total


def estimate_request(request: ModelRequest) -> int:
    tools = sum(
        2 * TOKENS_PER_MESSAGE + estimate_text(json.dumps(vars(tool))) for tool in request.tools
    )
    return estimate_text(request.system) + tools + estimate_tokens(request.messages)
