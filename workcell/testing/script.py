"""What a script may say, and how a request tells which of its turns is due."""

import json
import re
import zlib
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from workcell.errors import ConfigurationError

Json = dict[str, Any]
TurnFunction = Callable[[Json], Json | Awaitable[Json]]

# Workcell asks for a summary with this line, followed by one JSON object for each message.
_TRANSCRIPT = "<transcript>\n"
_BOOKMARK = re.compile(r"\[script (\w{8}), turn (\d+)\]")


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @classmethod
    def parse(cls, value: Any, where: str) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            problem = error.errors()[0]
            position = ".".join(map(str, problem["loc"]))
            raise ConfigurationError(
                f"{where} is not valid: {position}: {problem['msg']}."
            ) from None


class Fault(_Part):
    kind: Literal["status", "error", "reset", "eof", "stall", "silence", "empty", "raw"] = "status"
    status: int | None = Field(None, ge=200, le=599)
    message: str = "Provider returned error"
    metadata: Json = {}
    retry_after: float | str | None = None
    after_events: int = Field(2, ge=0)
    usage: Json | None = None
    body: str = ""
    model: str = ""
    times: int | Literal["always"] = 1

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, int):
            return {"status": value}
        return {"kind": value} if isinstance(value, str) else value


class Call(_Part):
    name: str
    arguments: Json | str = {}
    """A string is sent as it is, valid or not."""
    id: str = ""


class Turn(_Part):
    text: str = ""
    tool_calls: list[Call] = []
    reasoning: str = ""
    finish_reason: str = ""
    delay_seconds: float = Field(0, ge=0)
    pause_seconds: float = Field(0, ge=0)
    stream_seconds: float = Field(0, ge=0)
    usage: Json = {}
    faults: list[Fault] = []


class ListedModel(_Part):
    id: str
    window: int = Field(1_000_000, gt=0)
    prices: tuple[float, float] | None = (2, 10)
    """USD for a million prompt tokens and a million completion tokens; None if unknown."""
    sees_images: bool = True


class _Script(_Part):
    match: str = ""
    turns: list[Turn] = []


class ScriptFile(_Script):
    scripts: list[_Script] = []
    models: list[ListedModel] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise ConfigurationError(f"Can't read the script {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise ConfigurationError(f"The script {path} is not valid JSON: {error}.") from None
        content = {"turns": content} if isinstance(content, list) else content
        script = cls.parse(content, f"The script {path}")
        if not script.turns and not script.scripts:
            raise ConfigurationError(f'The script {path} has no turns. Try [{{"text": "Hi"}}].')
        return script


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def is_summary_request(body: Json) -> bool:
    """Whether Workcell is compacting a conversation, rather than asking for its next turn."""
    return not body.get("tools") and text_of(body["messages"][-1]).startswith(_TRANSCRIPT)


def locate(body: Json, matches: Iterable[str]) -> tuple[str, int]:
    """The script that a request belongs to, and how many of its turns have been taken."""
    messages = body["messages"]
    if is_summary_request(body):
        lines = text_of(messages[-1]).split("\n")
        messages = [json.loads(line) for line in lines if line.startswith("{")]
    taken = 0
    for message in reversed(messages):
        if message["role"] == "assistant":
            taken += 1
        elif message["role"] == "user":
            text = text_of(message)
            if mark := _BOOKMARK.search(text):
                marked = (match for match in matches if _digest(match) == mark[1])
                return next(marked, ""), taken + int(mark[2])
            if found := [match for match in matches if match and match in text]:
                return max(found, key=len), taken
    return "", taken


def summary(match: str, taken: int) -> Turn:
    """It holds a bookmark, so that the script goes on once the turns that it replaces are gone."""
    return Turn(text=f"Scripted summary. [script {_digest(match)}, turn {taken}]")


def _digest(match: str) -> str:
    return f"{zlib.crc32(match.encode()):08x}"
