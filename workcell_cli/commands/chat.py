"""`workcell chat`: each turn is a task that continues the last one."""

import argparse
import asyncio
import sys
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from workcell._client.client import Client
from workcell._client.folder import PackedFolder, pack
from workcell._client.launcher import agent_client
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError
from workcell.settings import Settings
from workcell_cli import patches
from workcell_cli.arguments import Parser
from workcell_cli.display import Display, count, describe_usage
from workcell_cli.following import Follower
from workcell_cli.signals import Stop, run_command
from workcell_cli.task_options import add_task_options, propose_setup, task_request
from workcell_cli.terminal import notify

COMMANDS = {
    "/diff": "show all changes so far",
    "/undo": "take back the last turn, with its changes",
    "/apply": "write the changes to the folder",
    "/cost": "show what the conversation has spent",
    "/help": "show this list",
    "/exit": "leave; so does Ctrl-D",
}


def main(argv: list[str]) -> int:
    parser = Parser(
        "chat",
        "Works on a copy of a folder, in a conversation. The folder changes only with /apply.",
        usage="workcell chat [options]",
    )
    add_task_options(parser, default_mode="ask")
    options = parser.parse_args(argv)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        parser.error("a chat needs a terminal; in a script, use `workcell run`")
    with pack(options.folder) as packed:
        request = task_request(options)
        return run_command(lambda stop: _chat(options, request, packed, stop))


async def _chat(
    options: argparse.Namespace, request: pb.RunTaskRequest, packed: PackedFolder, stop: Stop
) -> int:
    async with agent_client(options.server, options.plaintext) as client:
        request.workspace.artifact_id = await client.upload_artifact(packed.archive)
        await propose_setup(client, options, request)
        chat = Chat(client, request, options.folder, packed, stop)
        try:
            await chat.converse()
        finally:
            chat.save_unapplied()
    return 0


class Chat:
    def __init__(
        self,
        client: Client,
        first: pb.RunTaskRequest,
        folder: Path,
        packed: PackedFolder,
        stop: Stop,
    ) -> None:
        self._client = client
        self._first = first
        self._packed = packed
        self._checkout = patches.Checkout(folder, packed.fingerprints)
        self._stop = stop
        self._display = Display()
        self._turns: list[pb.Event] = []  # each turn's `finished`
        self._spent: list[pb.Usage] = []  # undone turns too
        self._follower = Follower(client, stop, self._display)

    @property
    def _result(self) -> pb.Result:
        return self._turns[-1].finished.result if self._turns else pb.Result()

    async def converse(self) -> None:
        session: PromptSession[str] = PromptSession(
            history=_history(), completer=WordCompleter(list(COMMANDS), sentence=True)
        )
        self._display.say(f"Working on a copy of {self._checkout.folder.resolve()}.", "bold")
        self._display.say("Say what to do. /help lists the commands; Ctrl-C ends a turn.", "dim")
        while not self._stop.is_final:
            try:
                line = (await session.prompt_async("\n> ", handle_sigint=False)).strip()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            if line in ("/exit", "/quit"):
                return
            try:
                await self._handle(line)
            except (WorkcellError, OSError) as error:
                self._display.say(str(error), "red")

    def save_unapplied(self) -> None:
        diff = self._result.patch.diff
        if diff and diff != self._checkout.applied:
            saved = patches.save(self._turns[-1].task_id, diff)
            if self._checkout.applied:
                notify(f"The whole patch, against the folder before any /apply, is in {saved}")
            else:
                command = patches.apply_command(self._checkout.folder, saved)
                notify(f"The patch is saved. To apply it: {command}")

    async def _handle(self, line: str) -> None:
        say = self._display.say
        match line:
            case "":
                pass
            case "/diff" if self._result.patch.diff:
                self._display.diff(self._result.patch.diff.decode(errors="replace"), max_lines=None)
            case "/diff":
                say("No changes.")
            case "/undo" if self._turns:
                self._turns.pop()
                stale = self._checkout.applied not in (b"", self._result.patch.diff)
                say("Took back the last turn." + " /apply updates the folder too." * stale)
            case "/undo":
                say("Nothing to undo.")
            case "/apply":
                await self._apply()
            case "/cost":
                say(f"{count(len(self._spent), 'turn')}, {describe_usage(*self._spent)}")
            case _ if line.startswith("/") and line[1:].isalpha():
                say("\n".join(f"{name:8}{meaning}" for name, meaning in COMMANDS.items()))
            case _:
                await self._take_turn(line)

    async def _take_turn(self, goal: str) -> None:
        if self._turns:
            previous = self._turns[-1].task_id
            request = pb.RunTaskRequest(continue_task_id=previous, labels=self._first.labels)
        else:
            request = self._first
        self._stop.requested.clear()
        request.goal = goal
        last = await self._follower.follow(self._client.stream(request))
        self._spent.append(last.finished.result.usage)
        # A turn that failed before the model answered is nothing to build on.
        if last.finished.result.steps:
            self._turns.append(last)

    async def _apply(self) -> None:
        diff = self._result.patch.diff
        if diff == self._checkout.applied:
            self._display.say("The folder is up to date.")
        elif diff and self._first.checks and not self._result.verified:
            self._display.say("Not applied: these changes have not passed the checks.", "red")
        else:
            await asyncio.to_thread(self._checkout.apply, diff)
            self._display.say(f"Applied, {'' if self._result.verified else 'un'}verified.", "green")
            if diff:
                folder, task_id = self._checkout.folder, self._turns[-1].task_id
                if notice := patches.undo_notice(self._packed, folder, task_id, self._result.patch):
                    self._display.say(notice)


def _history() -> History:
    path = Settings.load().data_dir / "chat-history"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
