"""One call through Vercel's AI SDK, in place of our own client. All around it stays the same."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import ai
import httpx2
import openai
from ai.providers.openai import OpenAIChatCompletionsProtocol

from agent_service.model.chat import ChatModel
from agent_service.model.failures import CallError, Reason, classify, retry_after_seconds
from agent_service.model.incoming import ReplyBuilder
from agent_service.model.outgoing import Json, encoded_body
from agent_service.model.protocol import ModelError, ModelRequest
from agent_service.model.sending import WithdrawableBody
from agent_service.model.timeouts import StallTimer


class VercelModel(ChatModel):
    async def _read(
        self, request: ModelRequest, builder: ReplyBuilder
    ) -> AsyncGenerator[str, None]:
        endpoint, timer = self.endpoint, StallTimer(self.timeouts)
        sees_images = (await endpoint.catalog.info(request.model)).sees_images
        body = json.loads(
            encoded_body(request, endpoint.dialect, endpoint.reasoning_effort, sees_images)
        )
        messages = [_message(message) for message in body.pop("messages")]
        tools = [_tool(tool["function"]) for tool in body.pop("tools", ())]
        params = ai.InferenceRequestParams(extra_body=body)

        async def hold_back(sent: Any) -> None:
            if not isinstance(sent.stream, _Body):  # a redirected request has one already
                sent.stream = _Body(sent.content, request.before_send)

        async def listen(response: Any) -> None:
            response.stream = _Heard(response.stream, timer)

        # A client for each call: the SDK leaves a stream's connection open if it is abandoned.
        client = openai.AsyncOpenAI(
            base_url=endpoint.base_url,
            api_key=endpoint.api_key or "none",  # or it would send OPENAI_API_KEY
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(
                verify=endpoint.connections.tls,
                event_hooks={"request": [hold_back], "response": [listen]},
            ),
        )
        provider = ai.get_provider(
            "openai", client=client, protocol=OpenAIChatCompletionsProtocol()
        )
        model = ai.Model(id=request.model, provider=provider)
        try:
            async with (
                timer,
                client,
                ai.stream(model, messages, tools=tools, params=params) as events,
            ):
                while event := await timer.wait(anext(events, None)):
                    outputs = builder.outputs
                    if text := builder.add(_chunk(event)):
                        yield text
                    if builder.outputs > outputs:
                        timer.heard_output(is_finished=bool(builder.finish_reason))
        except (ai.AIError, httpx2.HTTPError, ValueError, AttributeError) as error:
            raise _failure(error) from None
        if not builder.finish_reason:
            raise CallError(Reason.UNAVAILABLE, "the stream ended before the reply did")


class _Body(WithdrawableBody, httpx2.AsyncByteStream):
    """The same, of the type that the SDK's client requires."""


@dataclass
class _Heard(httpx2.AsyncByteStream):
    """Tells the timer of keep-alives, which the SDK does not pass on."""

    inner: Any
    timer: StallTimer

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self.inner:
            self.timer.heard_bytes()
            yield chunk

    async def aclose(self) -> None:
        await self.inner.aclose()


def _failure(error: Any) -> ModelError:
    if not isinstance(error, ai.ProviderAPIError):
        return CallError(Reason.UNAVAILABLE, f"the stream failed: {error!r}")
    if not (http := error.http_context):
        return classify(error.body or str(error))
    retry_after = retry_after_seconds(http.response.headers)
    return classify(error.body or str(error), http.status_code, retry_after)


def _tool(function: Json) -> Any:
    spec = ai.tools.ToolSpec(description=function["description"], params=function["parameters"])
    return ai.tools.Tool(kind="function", name=function["name"], spec=spec)


def _message(message: Json) -> Any:
    if message["role"] == "tool":
        return ai.tool_message(tool_call_id=message["tool_call_id"], result=next(_parts(message)))
    return ai.message(*_parts(message), role=message["role"])


def _parts(message: Json) -> Iterator[Any]:
    if isinstance(content := message["content"], str):
        yield content
    for part in content if isinstance(content, list) else ():
        yield part["text"] if part["type"] == "text" else ai.file_part(part["image_url"]["url"])
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield ai.messages.ToolCallPart(tool_call_id=call["id"], tool_name=name, tool_args=arguments)


def _chunk(event: Any) -> Json:
    """An SDK event as a chunk, so that one builder checks the replies of both clients."""
    delta: Json = {}
    match event:
        case ai.events.TextDelta():
            delta["content"] = event.chunk
        case ai.events.ReasoningDelta():
            delta["reasoning"] = event.chunk
        case ai.events.ToolStart():
            delta["tool_calls"] = [
                {"id": event.tool_call_id, "function": {"name": event.tool_name}}
            ]
        case ai.events.ToolDelta():
            fragment = {"id": event.tool_call_id, "function": {"arguments": event.chunk}}
            delta["tool_calls"] = [fragment]
        case ai.events.StreamEnd():
            usage = event.usage and event.usage.raw
            return {"choices": [{"finish_reason": event.finish_reason}], "usage": usage}
    return {"choices": [{"delta": delta}]}
