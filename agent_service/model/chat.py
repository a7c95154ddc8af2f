"""One streamed call to a chat completions API."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from agent_service.model.connections import ConnectTimeoutError, Response
from agent_service.model.endpoint import Endpoint
from agent_service.model.failures import CallError, Reason, from_response
from agent_service.model.incoming import ReplyBuilder
from agent_service.model.outgoing import encoded_body
from agent_service.model.protocol import ModelError, ModelEvent, ModelRequest, TextDelta
from agent_service.model.sending import WithdrawableBody
from agent_service.model.timeouts import StallTimer, Timeouts

MAX_STREAM_BYTES = 64 * 1024 * 1024
MAX_BODY_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class ChatModel:
    endpoint: Endpoint
    timeouts: Timeouts

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        builder = ReplyBuilder(request)
        try:
            async with contextlib.aclosing(self._read(request, builder)) as texts:
                async for text in texts:
                    yield TextDelta(text)
            rest, reply = builder.finish()
            if rest:
                yield TextDelta(rest)
        except ModelError as error:
            error.usage = builder.spent()
            raise
        except (asyncio.CancelledError, GeneratorExit):
            request.on_cancel(request.model, builder.estimate())
            raise
        yield reply

    async def _read(
        self, request: ModelRequest, builder: ReplyBuilder
    ) -> AsyncGenerator[str, None]:
        """Feeds the reply to the builder, and gives its text as it comes."""
        endpoint = self.endpoint
        sees_images = (await endpoint.catalog.info(request.model)).sees_images
        body = encoded_body(request, endpoint.dialect, endpoint.reasoning_effort, sees_images)
        content = WithdrawableBody(body, request.before_send)
        call = endpoint.connections.request("POST", "/chat/completions", content)
        del body
        try:
            async with StallTimer(self.timeouts) as timer, contextlib.AsyncExitStack() as stack:
                response = await timer.wait(stack.enter_async_context(call))
                async with contextlib.aclosing(_texts(response, builder, timer)) as texts:
                    async for text in texts:
                        yield text
        except OSError as error:
            if not builder.finish_reason:  # after it, only the usage can be missing
                slow = isinstance(error, ConnectTimeoutError)
                raise CallError(
                    Reason.STALLED if slow else Reason.UNAVAILABLE,
                    f"the connection to {endpoint.base_url} failed: "
                    f"{str(error) or type(error).__name__}",
                ) from None
        except CallError as error:
            if not (builder.finish_reason and error.reason == Reason.STALLED):
                raise


async def _texts(
    response: Response, builder: ReplyBuilder, timer: StallTimer
) -> AsyncGenerator[str, None]:
    """One piece for each read, however many events it holds, since each piece is a message."""
    if response.status_code != 200:
        body = await timer.wait(response.read(MAX_BODY_BYTES))
        raise from_response(response.status_code, body, response.headers)
    if response.headers.get("content-type", "").startswith("application/json"):
        if text := _add(builder, await timer.wait(response.read(MAX_BODY_BYTES))):
            yield text
        return
    parser, size = EventParser(), 0
    while chunk := await timer.wait(response.next_bytes()):
        timer.heard_bytes()
        if (size := size + len(chunk)) > MAX_STREAM_BYTES:
            raise CallError(Reason.BAD_REPLY, f"the reply passed {MAX_STREAM_BYTES} bytes")
        text, outputs = "", builder.outputs
        try:
            for data in parser.feed(chunk):
                if data == b"[DONE]":
                    return
                text += _add(builder, data)
        finally:  # the text before an end or an error is shown too
            if text:
                yield text
        if builder.outputs > outputs:
            timer.heard_output(is_finished=bool(builder.finish_reason))
    raise ConnectionError("the stream ended before the reply did")


def _add(builder: ReplyBuilder, data: bytes) -> str:
    try:
        return builder.add(json.loads(data.decode(errors="replace")))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        # Not the data itself, which may be reasoning.
        raise CallError(Reason.BAD_REPLY, f"a chunk was malformed: {error}") from None


class EventParser:
    """Splits server-sent events as bytes: a split of text would also break lines at U+2028."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes. Comments are no events."""
        lines = chunk.removeprefix(b"\n" if self._after_return else b"").splitlines(keepends=True)
        self._after_return = chunk.endswith(b"\r") if chunk else self._after_return
        events = []
        for piece in lines:
            self._line += piece
            if not piece.endswith((b"\r", b"\n")):
                break
            line = bytes(self._line).removeprefix(b"\xef\xbb\xbf").rstrip()
            self._line.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:].lstrip())
            elif not line:
                if data := b"\n".join(self._data):
                    events.append(data)
                self._data.clear()
        return events
