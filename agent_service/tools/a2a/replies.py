"""Turns a peer's reply into what a model can read."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby

from a2a import types as a2a
from google.protobuf.struct_pb2 import Struct

from agent_service.model.image_headers import image_type
from agent_service.model.images import MAX_IMAGE_BYTES
from agent_service.model.protocol import Image
from agent_service.proto_values import from_struct
from agent_service.tools.tool import Output

MAX_IMAGES = 8


def output_of(reply: a2a.Task | a2a.Message) -> Output:
    """A task's artifacts, and then what the peer said last. No link is followed."""
    images: list[Image] = []
    if isinstance(reply, a2a.Message):
        return Output(_text(reply.parts, images), tuple(images))
    texts = [
        (f"[artifact {artifact.name}]\n" if artifact.name else "")
        # An artifact that was streamed has a part for each piece of its text.
        + _text(artifact.parts, images, between_texts="")
        for artifact in reply.artifacts
    ]
    said = reply.status.message.parts
    if not (texts or said) and reply.history and reply.history[-1].role == a2a.Role.ROLE_AGENT:
        said = reply.history[-1].parts
    texts.append(_text(said, images))
    return Output("\n\n".join(filter(None, texts)), tuple(images))


def _text(parts: Iterable[a2a.Part], images: list[Image], between_texts: str = "\n") -> str:
    lines: list[str] = []
    for are_texts, run in groupby(parts, lambda part: part.HasField("text")):
        if are_texts:
            lines.append(between_texts.join(part.text for part in run))
        else:
            lines += (_other(part, images) for part in run)
    return "\n".join(lines)


def _other(part: a2a.Part, images: list[Image]) -> str:
    file = f"file {part.filename}".strip()
    if part.HasField("data"):
        value = from_struct(Struct(fields={"value": part.data}))["value"]
        return json.dumps(value, ensure_ascii=False)
    if part.HasField("url"):
        return f"[{file}: {part.url}]"
    if kind := image_type(part.raw):
        if len(images) < MAX_IMAGES and len(part.raw) <= MAX_IMAGE_BYTES:
            images.append(Image(kind, part.raw))
            return f"[image {len(images)}]"
    elif b"\0" not in part.raw:
        with suppress(UnicodeDecodeError):
            return f"[{file}]\n{part.raw.decode()}"
    return f"[{file} left out: it can't be shown]"
