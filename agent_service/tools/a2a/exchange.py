"""Sends a peer one message, once, and follows its task until that ends or asks a question."""

import asyncio
import uuid
from contextlib import suppress

from a2a import types as a2a
from a2a.client import A2AClientError, Client, ClientCallContext

FIRST_POLL_SECONDS = 0.05
MAX_POLL_SECONDS = 2.0
# A connection that died without a word must not use up the whole call's time.
POLL_TIMEOUT_SECONDS = 30
# About a minute, in which a peer can restart.
MAX_FAILED_POLLS = 30
# The task that is being stopped waits for this.
CANCEL_SECONDS = 3

_SETTLED = (
    *(a2a.TaskState.TASK_STATE_COMPLETED, a2a.TaskState.TASK_STATE_FAILED),
    *(a2a.TaskState.TASK_STATE_CANCELED, a2a.TaskState.TASK_STATE_REJECTED),
    *(a2a.TaskState.TASK_STATE_INPUT_REQUIRED, a2a.TaskState.TASK_STATE_AUTH_REQUIRED),
)


class Exchange:
    """It polls, and does not stream: a poll can be repeated, and every peer answers one."""

    def __init__(self, client: Client, text: str, context_id: str, task_id: str) -> None:
        self._client, self._task_id = client, task_id
        message = a2a.Message(
            message_id=str(uuid.uuid4()),
            role=a2a.Role.ROLE_USER,
            parts=[a2a.Part(text=text)],
            context_id=context_id,
            task_id=task_id,
        )
        # A new task's id is needed early, to cancel it. An early reply to an answer, though, may
        # still show the question that was answered.
        configuration = a2a.SendMessageConfiguration(
            return_immediately=not task_id, history_length=1
        )
        request = a2a.SendMessageRequest(message=message, configuration=configuration)
        self._sending = asyncio.create_task(self._send(request))

    async def outcome(self) -> a2a.Task | a2a.Message:
        # Shielded, so that `cancel` can still learn the task's id.
        reply = await asyncio.shield(self._sending)
        if reply.HasField("message"):
            return reply.message
        task, pause, failures = reply.task, FIRST_POLL_SECONDS, 0
        while task.status.state not in _SETTLED:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, MAX_POLL_SECONDS)
            try:
                request = a2a.GetTaskRequest(id=self._task_id, history_length=1)
                limit = ClientCallContext(timeout=POLL_TIMEOUT_SECONDS)
                task, failures = await self._client.get_task(request, context=limit), 0
            except A2AClientError:  # the network's or HTTP's, and not the peer's own refusal
                if (failures := failures + 1) == MAX_FAILED_POLLS:
                    raise
        return task

    async def cancel(self) -> bool:
        """Whether the peer has confirmed that its task is cancelled."""
        try:
            with suppress(Exception):
                async with asyncio.timeout(CANCEL_SECONDS):
                    if not self._task_id:
                        await self._sending
                    if self._task_id:
                        request = a2a.CancelTaskRequest(id=self._task_id)
                        task = await self._client.cancel_task(request)
                        return task.status.state == a2a.TaskState.TASK_STATE_CANCELED
            return False
        finally:
            self._sending.cancel()

    async def _send(self, request: a2a.SendMessageRequest) -> a2a.StreamResponse:
        [reply] = [each async for each in self._client.send_message(request)]
        self._task_id = reply.task.id or self._task_id
        return reply
