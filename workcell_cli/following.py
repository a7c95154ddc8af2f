"""Follows a task to its end: shows its events, asks for approvals, and cancels it on Ctrl-C."""

import asyncio
import json
import sys
import termios
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext, suppress

from google.protobuf.json_format import MessageToDict

from workcell._client.client import Client
from workcell.agent import v1 as pb
from workcell.errors import AlreadyExistsError, FailedPreconditionError, WorkcellError
from workcell_cli.arguments import COULD_NOT_START, FAILED
from workcell_cli.display import Display, never_began
from workcell_cli.signals import Stop
from workcell_cli.terminal import discard_output, literal

Answer = dict[str, bool | str]


class Follower:
    """With no display or terminal it denies every approval, or the task would wait a day."""

    def __init__(self, client: Client, stop: Stop, display: Display | None = None) -> None:
        self._client = client
        self._stop = stop
        self._display = display
        self._always_allowed: set[str] = set()

    async def follow(self, events: AsyncGenerator[pb.Event]) -> pb.Event:
        """Returns the `finished` event, which after a stop has the patch so far."""
        with self._display.working() if self._display else nullcontext(), self._stop.deferred():
            async with aclosing(events):
                event = await anext(events)
                canceller = asyncio.create_task(self._cancel_on_stop(event.task_id))
                try:
                    while True:
                        try:
                            await self._handle(event)
                        except OSError:  # the pipe or terminal is gone, but the patch is still due
                            discard_output()
                            self._stop.requested.set()
                        if event.HasField("finished"):
                            return event
                        event = await anext(events)
                finally:
                    canceller.cancel()

    async def _cancel_on_stop(self, task_id: str) -> None:
        await self._stop.requested.wait()
        with suppress(WorkcellError):  # the stream meets the same outage, and reports it
            await self._client.cancel(task_id)

    async def _handle(self, event: pb.Event) -> None:
        if self._display:
            self._display.show(event)
        needed = event.input_needed
        if needed.kind != pb.INPUT_KIND_APPROVAL or self._stop.requested.is_set():
            return
        if needed.branch and not await self._is_pending(event.task_id, needed):
            return
        answer: Answer = {"deny": "Nobody is there to approve this."}
        if needed.name in self._always_allowed:
            answer = {"approve": True}
        elif self._display and self._display.is_interactive:
            try:
                with self._display.paused():
                    answer = await self._ask(needed, self._display)
            except (KeyboardInterrupt, EOFError):
                self._stop.requested.set()
                return
        with suppress(AlreadyExistsError, FailedPreconditionError):  # settled meanwhile
            await self._client.answer(event.task_id, needed.call_id, **answer)

    async def _is_pending(self, task_id: str, needed: pb.InputNeeded) -> bool:
        """While a person read an earlier question, another branch may have won."""
        pending = (await self._client.get(task_id)).pending_inputs
        return any(each.call_id == needed.call_id for each in pending)

    async def _ask(self, needed: pb.InputNeeded, display: Display) -> Answer:
        from prompt_toolkit import PromptSession  # slow to import, and most runs never ask
        from prompt_toolkit.input.typeahead import clear_typeahead

        display.diff(needed.preview or json.dumps(MessageToDict(needed.input)), max_lines=None)
        session: PromptSession[str] = PromptSession()
        # What was typed before the question was shown is no answer to it.
        clear_typeahead(session.input)
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        whom = f" branch {needed.branch}" if needed.branch else ""
        question = literal(f"Allow{whom}? y(es), n(o), a(lways {needed.name}), or say why not: ")
        while not (reply := (await session.prompt_async(question, handle_sigint=False)).strip()):
            pass
        if reply.lower() in ("a", "always"):
            self._always_allowed.add(needed.name)
        if reply.lower() in ("y", "yes", "a", "always"):
            return {"approve": True}
        return {"approve": False} if reply.lower() in ("n", "no") else {"deny": reply}


def exit_code(result: pb.Result) -> int:
    if result.status == pb.TASK_STATUS_SUCCEEDED:
        return 0
    return COULD_NOT_START if never_began(result) else FAILED
