"""Answers a task's requests for approval, by asking the user."""

import json
import sys
import termios
from contextlib import suppress

from google.protobuf.json_format import MessageToDict

from workcell._client.client import Client
from workcell.agent import v1 as pb
from workcell.errors import AlreadyExistsError, FailedPreconditionError
from workcell_cli.display import Display
from workcell_cli.following import Stop
from workcell_cli.terminal import literal

Answer = dict[str, bool | str]


class Approver:
    """With no display, or no terminal, it denies: a task must not wait a day for nobody."""

    def __init__(self, client: Client, stop: Stop, display: Display | None = None) -> None:
        self._client = client
        self._stop = stop
        self._display = display
        self._always_allowed: set[str] = set()

    async def handle(self, event: pb.Event) -> None:
        if self._display:
            self._display.show(event)
        needed = event.input_needed
        if needed.kind != pb.INPUT_KIND_APPROVAL or self._stop.requested.is_set():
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

    async def _ask(self, needed: pb.InputNeeded, display: Display) -> Answer:
        from prompt_toolkit import PromptSession  # slow to import, and most runs never ask
        from prompt_toolkit.input.typeahead import clear_typeahead

        display.diff(needed.preview or json.dumps(MessageToDict(needed.input)), max_lines=None)
        session: PromptSession[str] = PromptSession()
        # What was typed before the question was shown is no answer to it.
        clear_typeahead(session.input)
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        question = literal(f"Allow? y(es), n(o), a(lways {needed.name}), or say why not: ")
        while not (reply := (await session.prompt_async(question, handle_sigint=False)).strip()):
            pass
        if reply.lower() in ("a", "always"):
            self._always_allowed.add(needed.name)
        if reply.lower() in ("y", "yes", "a", "always"):
            return {"approve": True}
        return {"approve": False} if reply.lower() in ("n", "no") else {"deny": reply}
