"""Messages as JSON. This is a stored format: a later release may add keys, but never change one."""

import base64
from typing import Any

from agent_service.model.protocol import (
    AssistantMessage,
    Image,
    Message,
    ToolCall,
    ToolMessage,
    UserMessage,
)


def encode(message: Message) -> dict[str, Any]:
    if isinstance(message, AssistantMessage):
        return {
            "role": "assistant",
            "model": message.model,
            "text": message.text,
            "calls": [
                {"id": c.id, "name": c.name, "arguments": c.arguments, "problem": c.problem}
                for c in message.calls
            ],
            "private": message.private,
        }
    images = [
        {"media_type": image.media_type, "data": base64.b64encode(image.data).decode()}
        for image in message.images
    ]
    if isinstance(message, ToolMessage):
        return {"role": "tool", "call_id": message.call_id, "text": message.text, "images": images}
    return {"role": "user", "text": message.text, "images": images}


def decode(stored: dict[str, Any]) -> Message:
    if stored["role"] == "assistant":
        calls = (
            ToolCall(c["id"], c["name"], c["arguments"], c["problem"]) for c in stored["calls"]
        )
        return AssistantMessage(stored["model"], stored["text"], tuple(calls), stored["private"])
    images = tuple(Image(i["media_type"], base64.b64decode(i["data"])) for i in stored["images"])
    if stored["role"] == "tool":
        return ToolMessage(stored["call_id"], stored["text"], images)
    return UserMessage(stored["text"], images)
