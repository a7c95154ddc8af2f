"""Corrects a model that writes a tool call as text, which would otherwise pass for its answer."""

from contextlib import suppress
from itertools import takewhile

from agent_service.interruptions import TaskFailedError
from agent_service.journal.conversation import Conversation
from agent_service.journal.metadata import EventMetadata
from agent_service.model.markup import is_written_call
from agent_service.model.protocol import ToolMessage, UserMessage
from agent_service.runner.run import Run
from agent_service.schemas import parse_json_answer

MAX_CORRECTIONS = 3
CORRECTION = (
    "Your reply has a tool call written as text, so nothing was run. Make the call through the "
    "API's tool calling, with no tags or JSON for it in your text. If you meant only to show such "
    "a call, put it in a code block, and write a sentence after it."
)


async def correct_written_call(run: Run, conversation: Conversation) -> None:
    """The call itself is never run: the text may only quote something that the model read."""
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
