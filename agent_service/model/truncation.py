"""Notices a server that cuts a long prompt without an error, as Ollama does.

The only sign is its count of the prompt's tokens, which is then less than the prompt can have.
"""

import json
import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from agent_service.model.endpoint import Endpoint
from agent_service.model.failures import overflow
from agent_service.model.outgoing import REASONING_KEYS
from agent_service.model.protocol import (
    AssistantMessage,
    Message,
    Model,
    ModelEvent,
    ModelRequest,
    Reply,
    ToolMessage,
)
from agent_service.model.tokens import estimate_text

# In a turn's `private`: the server's count of the prompt that it answered.
PROMPT_TOKENS = "prompt_tokens"
# Ollama's smallest default window is 2,048, and it keeps half. A lower count has another cause.
MIN_CUT_TOKENS = 1024
CHARACTERS_PER_TOKEN = 5
GROWTH_MARGIN_TOKENS = 32
_WORD = re.compile(r"[^\W_]+")


@dataclass(frozen=True)
class NoticingTruncation:
    inner: Model
    endpoint: Endpoint

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        window = (await self.endpoint.catalog.info(request.model)).window
        # A server that states its window enforces it with an error.
        may_cut = self.endpoint.dialect == "compatible" and not (
            await self.endpoint.catalog.stated_window(request.model)
        )
        async with aclosing(self.inner.stream(request)) as events:
            async for event in events:
                if may_cut and isinstance(event, Reply) and not event.is_estimated:
                    _refuse_if_cut(request, event, window)
                    event = event.remembering(PROMPT_TOKENS, _counted(event))
                yield event


def _counted(reply: Reply) -> int:
    """Some gateways leave the cached tokens out of the prompt's."""
    prompt, cached = reply.usage.prompt_tokens, reply.usage.cached_tokens
    return prompt + cached if cached > prompt else prompt


def _refuse_if_cut(request: ModelRequest, reply: Reply, believed_window: int) -> None:
    counted = _counted(reply)
    texts = [request.system, *(tool.description for tool in request.tools)]
    if counted < MIN_CUT_TOKENS or not (
        _has_more_tokens([*texts, *_texts(request.messages)], counted)
        or _grew_too_little(request, counted)
    ):
        return
    earlier = [turn.private.get(PROMPT_TOKENS, 0) for turn in request.own_turns()]
    known_to_fit = max([counted, *earlier])
    # Windows are mostly powers of two. If that guess has failed already, take what is certain.
    guess = 1 << (known_to_fit - 1).bit_length()
    error = overflow(
        f"the server cut the prompt to {counted} tokens. Give it a larger window (for Ollama, "
        "OLLAMA_CONTEXT_LENGTH), and name that in WORKCELL_MODEL_WINDOWS",
        guess if guess < believed_window else known_to_fit,
    )
    error.usage = reply.usage
    raise error


def _grew_too_little(request: ModelRequest, counted: int) -> bool:
    """The sharper test: the last prompt's count is exact, so only what is new has to be guessed."""
    messages = request.messages
    turns = [(n, each) for n, each in enumerate(messages) if isinstance(each, AssistantMessage)]
    if not turns:
        return False
    position, last = turns[-1]
    # At a user's message, templates drop all earlier reasoning, and old images may go.
    only_results = all(
        isinstance(each, ToolMessage) and not each.images for each in messages[position + 1 :]
    )
    if last.model != request.model or PROMPT_TOKENS not in last.private or not only_results:
        return False
    if counted == last.private[PROMPT_TOKENS]:
        # Either the server cuts to a round size, or its count is a stand-in that never changes.
        return counted % MIN_CUT_TOKENS <= 2
    # Some templates keep only the latest turn's reasoning.
    dropped = "".join(
        turn.private.get(key, "") for _, turn in turns[-2:-1] for key in REASONING_KEYS
    )
    growth = counted - last.private[PROMPT_TOKENS] + estimate_text(dropped)
    return _has_more_tokens(_texts(messages[position:]), growth + GROWTH_MARGIN_TOKENS)


def _texts(messages: Sequence[Message]) -> list[str]:
    return [message.text for message in messages] + [
        json.dumps(call.arguments, ensure_ascii=False)
        for message in messages
        if isinstance(message, AssistantMessage)
        for call in message.calls
    ]


def _has_more_tokens(texts: Iterable[str], tokens: int) -> bool:
    """Errs towards no: a long run of one character is few tokens, but no token spans two words."""
    text = " ".join(texts)
    return len(text) // CHARACTERS_PER_TOKEN > tokens and _WORD.subn("", text)[1] > tokens
