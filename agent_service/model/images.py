"""Leaves out the images that a model can't take, and tells it so.

An image stays in the history, so one that a provider refuses would fail every later turn.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from agent_service.model.failures import CallError, Reason
from agent_service.model.protocol import (
    AssistantMessage,
    Image,
    Message,
    Model,
    ModelEvent,
    ModelRequest,
    Reply,
    Retry,
)

# Anthropic's limits, which are the strictest of the large providers'. It takes 5 MB of base64.
MAX_IMAGE_BYTES = 3_750_000
MAX_SIDE_PIXELS = 8000
MAX_IMAGES = 100
LARGE_SIDE_PIXELS = 2000
MAX_IMAGES_IF_ANY_IS_LARGE = 20
# The oldest go in batches, since each change to the history's start costs its cached prompt.
IMAGES_DROPPED_AT_ONCE = 10

# In a turn's `private`: the number of messages before it whose images were refused, and why.
REFUSED_IMAGES = "refused_images"


@dataclass(frozen=True)
class DroppingUnusableImages:
    inner: Model

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        refusal: tuple[int, str] | None = None
        while True:
            messages = _usable(request, refusal)
            asking = replace(request, messages=messages)
            try:
                async with aclosing(self.inner.stream(asking)) as events:
                    async for event in events:
                        if refusal and isinstance(event, Reply):
                            event = event.remembering(REFUSED_IMAGES, list(refusal))
                        yield event
                return
            except CallError as error:
                suspects = _suspects(messages, request.model)
                # Many servers that can't see say only that a message's content must be a string.
                if not suspects or not (error.blames_image or error.reason == Reason.BAD_REQUEST):
                    raise
                refusal = (suspects, f"the provider refused it. {error.message}")
                yield Retry(request.model, request.model, error.message, usage=error.usage)


def _has_images(message: Message) -> bool:
    return not isinstance(message, AssistantMessage) and bool(message.images)


def _suspects(messages: Sequence[Message], model: str) -> int:
    """How many of the last messages to strip: first those that are new to the model, then all."""
    own = (
        back
        for back, message in enumerate(reversed(messages))
        if isinstance(message, AssistantMessage) and message.model == model
    )
    for count in (next(own, len(messages)), len(messages)):
        if any(map(_has_images, messages[len(messages) - count :])):
            return count
    return 0


def _usable(request: ModelRequest, refusal: tuple[int, str] | None) -> Sequence[Message]:
    messages = request.messages
    images = {
        (index, position): image
        for index, message in enumerate(messages)
        if not isinstance(message, AssistantMessage)
        for position, image in enumerate(message.images)
    }
    if not images:
        return messages
    refusals = [
        (index, *message.private[REFUSED_IMAGES])
        for index, message in enumerate(messages)
        if isinstance(message, AssistantMessage)
        and message.model == request.model
        and REFUSED_IMAGES in message.private
    ]
    refusals += [(len(messages), *refusal)] if refusal else []
    causes = {
        key: _too_large(image)
        or next((str(why) for end, back, why in refusals if end - back <= key[0] < end), "")
        for key, image in images.items()
    }
    kept = [key for key in images if not causes[key]]
    while len(kept) > _most_images([images[key] for key in kept]):
        for key in kept[:IMAGES_DROPPED_AT_ONCE]:
            causes[key] = "a request can't hold so many, and it is one of the oldest."
        del kept[:IMAGES_DROPPED_AT_ONCE]
    return [_without(message, index, causes) for index, message in enumerate(messages)]


def _most_images(images: list[Image]) -> int:
    any_is_large = any(max(image.size) > LARGE_SIDE_PIXELS for image in images)
    return MAX_IMAGES_IF_ANY_IS_LARGE if any_is_large else MAX_IMAGES


def _too_large(image: Image) -> str:
    width, height = image.size
    if max(width, height) > MAX_SIDE_PIXELS:
        return (
            f"it is {width} by {height} pixels, and a side may have {MAX_SIDE_PIXELS}. "
            "Scale it down or crop it."
        )
    if len(image.data) > MAX_IMAGE_BYTES:
        return f"it is over {MAX_IMAGE_BYTES:,} bytes. Scale it down."
    return ""


def _without(message: Message, index: int, causes: dict[tuple[int, int], str]) -> Message:
    if isinstance(message, AssistantMessage) or not message.images:
        return message
    lines, kept = [message.text], []
    for position, image in enumerate(message.images):
        if cause := causes[index, position]:
            lines.append(f"[Image {position + 1} was left out, so you have not seen it: {cause}]")
        else:
            kept.append(image)
    return replace(message, text="\n".join(lines), images=tuple(kept))
