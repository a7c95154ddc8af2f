"""The calls that write to a task: messages, answers and the cancellation."""

import asyncio
import secrets
from contextlib import suppress

from agent_service.api.base import Api
from agent_service.api.validation import MAX_TEXT_BYTES
from agent_service.journal.hub import inbox_topic
from agent_service.journal.inbox import MESSAGE_PREFIX, answer_key
from agent_service.journal.sanitizing import mask
from agent_service.request_rules import at_most, check_id, require, secrets_of
from agent_service.store.inboxes import CANCEL_KEY, InboxMessage
from workcell._server.auth import Caller
from workcell._server.masking import Masker
from workcell._server.offloading import offload, offload_if_long
from workcell.agent import v1 as pb
from workcell.errors import AlreadyExistsError, FailedPreconditionError, NotFoundError

MAX_TOOL_OUTPUT_BYTES = 4 * 1024 * 1024


class MessagesApi(Api):
    async def send_message(
        self, request: pb.SendMessageRequest, caller: Caller
    ) -> pb.SendMessageResponse:
        require(request.text.strip(), "The text is empty. Say what the agent should know.")
        at_most("text", request.text.encode(), MAX_TEXT_BYTES, "bytes")
        check_id("request_id", request.request_id)
        masker = await self._masker(caller, request.task_id)
        key = MESSAGE_PREFIX + (request.request_id or secrets.token_hex(16))
        await self._check_unused(request.task_id, request.request_id, key)
        text = await offload_if_long(masker.text, request.text)
        if not await self._post(request.task_id, InboxMessage(key, text.encode())):
            raise AlreadyExistsError(
                "REQUEST_ID_REUSED",
                "This request_id was used with other text. ToolContext a new one.",
            )
        return pb.SendMessageResponse()

    async def answer_tool_call(
        self, request: pb.AnswerToolCallRequest, caller: Caller
    ) -> pb.AnswerToolCallResponse:
        masker = await self._masker(caller, request.task_id)
        check_id("request_id", request.request_id)
        given = request.WhichOneof("answer")
        require(given, "Give one of approve, deny, output and error.")
        at_most("The answer", request.SerializeToString(), MAX_TOOL_OUTPUT_BYTES, "bytes")
        kind = pb.INPUT_KIND_APPROVAL if given in ("approve", "deny") else pb.INPUT_KIND_CLIENT_TOOL
        asked = await self.store.events.of_kinds(request.task_id, ["input_needed"])
        kinds = {e.input_needed.kind for e in asked if e.input_needed.call_id == request.call_id}
        if not kinds:
            raise NotFoundError(
                "CALL_NOT_FOUND", "No `input_needed` event of this task has that call_id."
            )
        require(kind in kinds, "Approvals take approve or deny; client tools take output or error.")
        mask(request, masker)
        letter = InboxMessage(answer_key(request.call_id, kind), request.SerializeToString())
        await self._check_unused(request.task_id, request.request_id, letter.key)
        if not await self._post(request.task_id, letter):
            raise AlreadyExistsError(
                "ALREADY_ANSWERED", "This call has another answer already, or its wait expired."
            )
        return pb.AnswerToolCallResponse()

    async def cancel_task(
        self, request: pb.CancelTaskRequest, caller: Caller
    ) -> pb.CancelTaskResponse:
        await self.store.tasks.get(caller.tenant, request.task_id)
        with suppress(FailedPreconditionError):  # it has finished, and stays as it is
            await self._post(request.task_id, InboxMessage(CANCEL_KEY))
        return pb.CancelTaskResponse()

    async def _masker(self, caller: Caller, task_id: str) -> Masker:
        await self.store.tasks.get(caller.tenant, task_id)
        secrets = secrets_of(await self.store.tasks.request(task_id))
        return await offload(self.services.masker.including, secrets)

    async def _check_unused(self, task_id: str, request_id: str, own_key: str) -> None:
        letters = await self.store.inboxes.read(task_id) if request_id else []
        if any(each.key != own_key and _request_id(each) == request_id for each in letters):
            raise AlreadyExistsError(
                "REQUEST_ID_REUSED",
                "Another message or answer has this request_id. ToolContext a new one.",
            )

    async def _post(self, task_id: str, letter: InboxMessage) -> bool:
        """False if a different letter holds the key."""

        async def post_and_wake() -> bool:
            first = await self.store.inboxes.post(task_id, letter)
            self.hub.wake(inbox_topic(task_id))
            if not letter.key.startswith(MESSAGE_PREFIX):
                await self.dispatcher.wake(task_id, cancelled=letter.key == CANCEL_KEY)
            return first == letter

        # A caller who hangs up between the two must not leave the task asleep.
        return await asyncio.shield(post_and_wake())


def _request_id(letter: InboxMessage) -> str:
    if letter.key.startswith(MESSAGE_PREFIX):
        return letter.key.removeprefix(MESSAGE_PREFIX)
    return pb.AnswerToolCallRequest.FromString(letter.body).request_id
