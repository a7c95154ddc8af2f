"""The worker's side of what callers send: messages, answers and the cancellation."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

from agent_service.interruptions import StoreUnavailableError, Waiting
from agent_service.journal.conversation import CallState
from agent_service.journal.hub import Subscription
from agent_service.journal.journal import Journal
from agent_service.store.inboxes import ANSWER_PREFIX, CANCEL_KEY, Inboxes, InboxMessage
from workcell.agent import v1 as pb

MESSAGE_PREFIX = "message/"
NO_ANSWER = "Nobody answered in time."
WITHDRAWN = "The branch that asked has ended."


def answer_key(call_id: str, kind: int) -> str:
    return f"{ANSWER_PREFIX}{call_id}/{kind}"


class Inbox:
    def __init__(
        self, inboxes: Inboxes, journal: Journal, messages: dict[str, bytes], answer_seconds: float
    ) -> None:
        self._inboxes = inboxes
        self._journal = journal
        self._answer_seconds = answer_seconds
        self.messages = messages
        self._news = asyncio.Condition()

    def of_branch(self, journal: Journal) -> Self:
        """The same messages, which each branch reads for itself."""
        view = copy.copy(self)
        view._journal = journal
        return view

    @property
    def cancelled(self) -> bool:
        return CANCEL_KEY in self.messages

    def unread_messages(self) -> list[str]:
        bodies = [body for key, body in self.messages.items() if key.startswith(MESSAGE_PREFIX)]
        return [body.decode() for body in bodies[len(self._journal.state.caller_messages) :]]

    async def refresh(self) -> None:
        for message in await self._inboxes.read(self._journal.claim.task_id, len(self.messages)):
            self.messages[message.key] = message.body
        async with self._news:
            self._news.notify_all()

    async def until_more_than(self, count: int) -> None:
        async with self._news:
            await self._news.wait_for(lambda: len(self.messages) > count)

    async def until_cancelled(self, subscription: Subscription) -> None:
        while not self.cancelled:
            await subscription.next()
            with suppress(StoreUnavailableError):  # the next poll tries again
                await self.refresh()

    async def ask(
        self,
        agent: str,
        call: CallState,
        kind: pb.InputKind.ValueType,
        describe: Callable[[], Awaitable[pb.InputNeeded]],
    ) -> pb.AnswerToolCallRequest:
        """Gives the caller's answer, or raises `Waiting`; the run that follows asks again."""
        if kind not in call.asked:
            needed = await describe()
            needed.MergeFrom(
                pb.InputNeeded(call_id=call.id, kind=kind, name=call.request.name, input=call.input)
            )
            needed.branch = self._journal.branch
            needed.expire_time.FromMilliseconds(int((time.time() + self._answer_seconds) * 1000))
            await self._journal.append(pb.Event(input_needed=needed, parent_call_id=agent))
        expires = call.asked[kind].expire_time.ToMilliseconds() / 1000
        if answer_key(call.id, kind) not in self.messages and time.time() < expires:
            raise Waiting(expires)
        return await self._settle(agent, call, kind, NO_ANSWER)

    def is_denied(self, call: CallState) -> bool:
        answer = self.messages.get(answer_key(call.id, pb.INPUT_KIND_APPROVAL))
        return answer is not None and not pb.AnswerToolCallRequest.FromString(answer).approve

    async def withdraw_questions(self) -> None:
        """For a branch that ends while its task goes on, so that no caller acts on them."""
        for conversation in self._journal.state.conversations.values():
            for call in conversation.calls:
                for kind in call.asked.keys() - call.answered:
                    await self._settle(conversation.id, call, kind, WITHDRAWN)

    async def _settle(
        self, agent: str, call: CallState, kind: int, why_not: str
    ) -> pb.AnswerToolCallRequest:
        """Journals the caller's answer, or else a denial."""
        key = answer_key(call.id, kind)
        if key not in self.messages:
            # Through the inbox, so that it can't cross with an answer at the last moment.
            denial = InboxMessage(key, pb.AnswerToolCallRequest(deny=why_not).SerializeToString())
            await self._inboxes.post(self._journal.claim.task_id, denial, refusable=False)
            await self.refresh()
        answer = pb.AnswerToolCallRequest.FromString(self.messages[key])
        if kind not in call.answered:
            answered = pb.InputAnswered(
                call_id=call.id,
                accepted=answer.approve or answer.HasField("output"),
                message=answer.deny or answer.error,
            )
            await self._journal.append(pb.Event(input_answered=answered, parent_call_id=agent))
        return answer
