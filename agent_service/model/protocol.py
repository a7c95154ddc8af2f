"""What the loop knows of a model: our own messages in, one stream of events out."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from agent_service.model.image_headers import image_size
from agent_service.model.sending import BeforeSend
from workcell.errors import WorkcellError


@dataclass(frozen=True)
class Image:
    media_type: str
    data: bytes

    @cached_property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels, or zeros if its header doesn't say."""
        return image_size(self.data)


@dataclass(frozen=True)
class ToolCall:
    id: str
    """The model's own id, unique in the history."""
    name: str
    arguments: dict[str, Any]
    problem: str = ""
    """If set, the call must not run, and this is its result: cut off, or not valid JSON."""


@dataclass(frozen=True)
class UserMessage:
    text: str
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class AssistantMessage:
    model: str
    text: str
    calls: tuple[ToolCall, ...] = ()
    private: dict[str, Any] = field(default_factory=dict)
    """Reasoning and signatures as JSON, for replay to `model` only. No API shows them."""


@dataclass(frozen=True)
class ToolMessage:
    call_id: str
    text: str
    images: tuple[Image, ...] = ()


Message = UserMessage | AssistantMessage | ToolMessage


def without_reasoning(messages: Sequence[Message]) -> list[Message]:
    return [replace(m, private={}) if isinstance(m, AssistantMessage) else m for m in messages]


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass
class LastEncoded:
    """A conversation's latest request as JSON, so that the next one encodes only what is new."""

    tools: list[ToolSpec] = field(default_factory=list)
    tools_json: bytes = b""
    form: tuple[object, ...] = ()
    """All else that the messages' JSON depends on."""
    messages: list[Message] = field(default_factory=list)
    messages_json: list[bytes] = field(default_factory=list)
    call_ids: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class ModelRequest:
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    model: str = ""
    """Empty for the service's primary."""
    fallback: str | None = None
    """None for the service's fallback, and empty for no fallback."""
    temperature: float | None = None
    max_tokens: int | None = None
    session_id: str = ""
    tenant: str = ""
    cache: bool = False
    on_cancel: Callable[[str, "Usage"], None] = lambda model, usage: None
    """Hears what was spent on a call that its reader stops, since no event can then carry it."""
    before_send: BeforeSend | None = None
    """Runs before the last byte of each try is sent, and raises if the call is no longer wanted."""
    last_encoded: LastEncoded = field(default_factory=LastEncoded, compare=False, repr=False)

    def own_turns(self) -> list[AssistantMessage]:
        turns = (each for each in self.messages if isinstance(each, AssistantMessage))
        return [turn for turn in turns if turn.model == self.model]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cost_usd: float | None = 0.0
    """None if the price is unknown."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            None
            if self.cost_usd is None or other.cost_usd is None
            else self.cost_usd + other.cost_usd,
        )


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class Retry:
    """A call failed and another follows: the deltas so far are void."""

    model: str
    next_model: str
    reason: str
    wait_seconds: float = 0.0
    usage: Usage = Usage()


@dataclass(frozen=True)
class Reply:
    """The last event of a stream that succeeds."""

    message: AssistantMessage
    usage: Usage
    truncated: bool = False
    """The text was cut off by the cap on tokens."""
    is_estimated: bool = False
    """The server did not count the tokens."""

    def remembering(self, key: str, value: Any) -> "Reply":
        """The same, with a note in its message's `private` for later calls to this model."""
        private = {**self.message.private, key: value}
        return replace(self, message=replace(self.message, private=private))


ModelEvent = TextDelta | Retry | Reply


class ModelError(WorkcellError):
    """No reply could be had. `usage` is what was spent and is in no `Retry` event."""

    usage = Usage()
    model = ""
    """The one that failed last."""


class ContextOverflowError(ModelError):
    """The request does not fit the window of the model that was to answer it."""

    window: int | None = None


class Model(Protocol):
    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]: ...
