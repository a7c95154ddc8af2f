"""One model turn: fit the history to the window, stream the reply, and journal it."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from agent_service.interruptions import Interruption, TaskFailedError
from agent_service.journal.conversation import Conversation
from agent_service.journal.metadata import EventMetadata
from agent_service.journal.sanitizing import masked
from agent_service.journal.spending import usage_to_proto
from agent_service.model.compaction import compact
from agent_service.model.markup import is_written_call
from agent_service.model.protocol import (
    ContextOverflowError,
    ModelError,
    ModelRequest,
    Reply,
    Retry,
    TextDelta,
    ToolMessage,
    Usage,
    UserMessage,
)
from agent_service.model.stored import encode
from agent_service.model.tokens import estimate_request
from agent_service.proto_values import duration
from agent_service.runner.announcements import ready_announcement
from agent_service.runner.run import Run
from agent_service.schemas import parse_json_answer
from agent_service.text import valid_text
from workcell._server.masking import StreamMasker
from workcell.agent import v1 as pb

COMPACT_AT_SHARE = 0.9
MAX_OVERFLOWS = 3
RECORD_CANCELLED_SECONDS = 2
CANCELLED_CALL = "The call was stopped before its reply was whole. Its usage is an estimate."
MAX_CORRECTIONS = 3
CORRECTION = (
    "Your reply has a tool call written as text, so nothing was run. Make the call through the "
    "API's tool calling, with no tags or JSON for it in your text. If you meant only to show such "
    "a call, put it in a code block, and write a sentence after it."
)


def model_request(request: pb.RunTaskRequest, **fields: Any) -> ModelRequest:
    options = request.model
    common = ModelRequest(
        system="",
        messages=[],
        model=options.primary,
        fallback=options.fallback if options.HasField("fallback") else None,
        temperature=options.temperature if options.HasField("temperature") else None,
        max_tokens=options.max_tokens or None,
        cache=options.cache,
    )
    return replace(common, **fields)


def _request_for(run: Run, conversation: Conversation) -> ModelRequest:
    initial, claim, sub_agent = run.state.initial, run.journal.claim, conversation.sub_agent
    return model_request(
        run.request,
        system=initial.system,
        messages=conversation.messages,
        last_encoded=conversation.last_encoded,
        tools=[spec for spec in initial.tools if not sub_agent or spec.name in sub_agent.tools],
        model=conversation.model(run.request),
        session_id=claim.task_id,
        tenant=claim.tenant,
        before_send=run.journal.confirm,
        # With cached replies, a later attempt would only repeat the first.
        cache=run.request.model.cache and run.state.attempt == 1,
    )


async def take_model_turn(run: Run, conversation: Conversation) -> None:
    cancelled: list[Retry] = []

    def on_cancel(model: str, usage: Usage) -> None:
        model = model or run.services.models.primary
        cancelled.append(Retry(model, "", CANCELLED_CALL, usage=usage))

    run.state.spending.turns_under_way += 1
    try:
        await _fit_and_ask(
            run, conversation, lambda: replace(_request_for(run, conversation), on_cancel=on_cancel)
        )
    except asyncio.CancelledError:
        # The provider bills for it, so it counts towards the task's and the tenant's limits.
        with suppress(Interruption, TimeoutError):
            async with asyncio.timeout(RECORD_CANCELLED_SECONDS):
                for call in cancelled:
                    await _record_retry(run, conversation, call)
        raise
    except ModelError as error:
        if error.usage != Usage():  # a failure that was paid for counts in the task's usage
            await _record_failure(run, conversation, error, next_model="")
        raise TaskFailedError(error.reason, error.message) from error
    finally:
        run.state.spending.turns_under_way -= 1


async def _fit_and_ask(
    run: Run, conversation: Conversation, next_request: Callable[[], ModelRequest]
) -> None:
    request = next_request()
    await _require_price(run, request)
    limit = await run.services.models.input_limit(request)
    if (conversation.reported_tokens() or estimate_request(request)) > limit * COMPACT_AT_SHARE:
        await _compact(run, conversation, request, limit)
    for tries_left in reversed(range(MAX_OVERFLOWS + 1)):
        request = next_request()
        try:
            return await _ask(run, conversation, request)
        except ContextOverflowError as error:
            limit = min(await run.services.models.input_limit(request), error.window or limit)
            if not tries_left or len(conversation.messages) < 2:
                raise
            await _record_failure(run, conversation, error, next_model=error.model)
            await _compact(run, conversation, request, limit)
    return None


async def _require_price(run: Run, request: ModelRequest) -> None:
    """The default models were priced when the task was admitted, but may have changed since."""
    models = run.services.models
    if not run.request.budget.HasField("max_cost_usd") or await models.priced(request):
        return
    # After a restart the list of prices may be late, and the reply may state its own cost.
    if run.state.spending.total.cost_usd is None or not models.awaits_prices(request):
        raise TaskFailedError(
            "PRICE_UNKNOWN",
            "The price of this task's models is no longer known, so max_cost_usd can't be "
            "enforced. Continue it with models whose price is.",
        )


async def _compact(run: Run, conversation: Conversation, request: ModelRequest, limit: int) -> None:
    on_retry = partial(_record_retry, run, conversation)
    done = await compact(run.services.models, request, limit, on_retry)
    if not done:
        return
    compacted = pb.Compacted(
        summary=valid_text(done.summary),
        messages_replaced=done.replaced,
        usage=usage_to_proto(done.usage),
        model=done.model,
    )
    event = pb.Event(compacted=compacted, parent_call_id=conversation.id)
    await run.journal.append(event, EventMetadata(pinned=conversation.pinned()))


async def _ask(run: Run, conversation: Conversation, request: ModelRequest) -> None:
    masking = StreamMasker(run.journal.masker)
    with run.journal.live(conversation.id) as live:
        async with aclosing(run.services.models.stream(request)) as events:
            async for event in events:
                match event:
                    case TextDelta():
                        live.say(valid_text(masking.feed(event.text)))
                    case Retry():
                        masking.flush()
                        live.end_turn()
                        await _record_retry(run, conversation, event)
                    case Reply():
                        live.say(valid_text(masking.flush()))
                        live.end_turn()
                        await _record_turn(run, conversation, event)


async def _record_turn(run: Run, conversation: Conversation, reply: Reply) -> None:
    prose_tools = [name for name, tool in run.tools.items() if tool.takes_prose]
    message = masked(reply.message, run.journal.masker, prose_tools)
    turn = pb.ModelTurn(model=message.model, text=message.text, usage=usage_to_proto(reply.usage))
    first_call = ready_announcement(run, conversation, message.calls[0]) if message.calls else None
    await run.journal.append(
        pb.Event(model_turn=turn, parent_call_id=conversation.id),
        EventMetadata(message=encode(message), truncated=reply.truncated),
        first_call=first_call,
    )


async def _record_retry(run: Run, conversation: Conversation, retry: Retry) -> None:
    event = pb.ModelRetry(
        model=retry.model,
        next_model=retry.next_model,
        reason=valid_text(retry.reason),
        wait=duration(retry.wait_seconds),
        usage=usage_to_proto(retry.usage),
    )
    await run.journal.append(pb.Event(model_retry=event, parent_call_id=conversation.id))


async def _record_failure(
    run: Run, conversation: Conversation, error: ModelError, next_model: str
) -> None:
    retry = Retry(error.model, next_model, error.message, usage=error.usage)
    await _record_retry(run, conversation, retry)


async def correct_written_call(run: Run, conversation: Conversation) -> None:
    """A call written as text would pass for the answer. It never runs, as it may be a quotation."""
    answer, offered = conversation.answer, run.offered_to(conversation)
    if answer is None or not offered or not is_written_call(answer, offered):
        return
    if run.request.HasField("output_schema") and not conversation.sub_agent:
        with suppress(ValueError):
            parse_json_answer(answer)
            return  # the schema decides
    since_last_call = takewhile(
        lambda message: not isinstance(message, ToolMessage), reversed(conversation.messages)
    )
    said = (message for message in since_last_call if isinstance(message, UserMessage))
    corrections = sum(1 for _ in takewhile(lambda message: message.text == CORRECTION, said))
    if corrections >= MAX_CORRECTIONS:
        raise TaskFailedError(
            "INVALID_TOOL_CALL",
            f"The model wrote its tool calls as text {corrections + 1} times in a row. Check that "
            "its server parses this model's tool calls, or choose another model.",
        )
    await run.journal.add_message(conversation.id, CORRECTION, EventMetadata())
