import os
import re
from contextlib import suppress

import pytest

from tests.support.services import eventually
from tests.support.stack import DONE, bash, call


class Terminal:
    def __init__(self):
        self.keyboard, self.device = os.openpty()
        os.set_blocking(self.keyboard, False)
        self.unread = b""

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    async def shows(self, text):
        def appeared():
            with suppress(BlockingIOError):
                self.unread += os.read(self.keyboard, 65536)
            return re.search(re.escape(text.encode()), self.unread)

        match = await eventually(appeared)
        self.unread = self.unread[match.end() :]

    async def answer(self, keys):
        await self.shows("\x1b[?2004h")  # a prompt asks for pastes to be marked as it opens
        self.type(keys)


@pytest.fixture
def terminal():
    made = Terminal()
    yield made
    os.close(made.keyboard)
    os.close(made.device)


async def test_a_conversation(user, script, server, model, terminal):
    answer = user.folder / "answer.txt"
    first = script(call("edit_file", path="answer.txt", old_string="41", new_string="42"), DONE)
    second = script(*(bash(f"echo {n} >> answer.txt") for n in (0, 43)), DONE)
    third = script(bash("echo 44 >> answer.txt"), call("write_file", path="x", content=""))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
    environment = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = await user.start("chat", *server, env=environment, **streams)

    await terminal.answer(f"{first}\r")
    await terminal.shows("+42")
    await terminal.answer("y\r")
    await terminal.answer(f"{second}\r")
    await terminal.answer("not zero\r")
    await terminal.answer("always\r")
    await terminal.answer("/apply\r")
    await terminal.shows("Applied, unverified")
    assert answer.read_text() == "42\n43\n"
    assert "not zero" in str(model.requests_for(second)[-1])

    await terminal.answer("/undo\r")
    await terminal.answer("/apply\r")
    await terminal.shows("Applied")
    assert answer.read_text() == "42\n"

    await terminal.answer(f"{third}\r")
    await terminal.answer("\x03")
    await terminal.shows("Cancelled")
    assert second not in str(model.requests_for(third)[-1])
    await terminal.answer("/cost\r")
    await terminal.shows("3 turns")
    await terminal.answer("\x04")
    assert await process.wait() == 0
    assert user.saved_patches()[0].read_bytes().endswith(b"-41\n+42\n+44\n")


@pytest.mark.parametrize(("keys", "is_run"), [("\n", True), ("n\n", False)])
async def test_a_terminal_is_asked_before_a_setup_runs(
    user, script, server, terminal, keys, is_run
):
    (user.folder / "requirements.txt").write_text("# nothing yet\n")
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
    process = await user.start("run", script(DONE), *server, env={"TERM": "dumb"}, **streams)

    await terminal.shows("pip install -r requirements.txt")
    await terminal.shows("[Y/n]")
    terminal.type(keys)
    assert await process.wait() == 0
    await terminal.shows("Task ")
    assert (b"Set-up: pip install" in terminal.unread) == is_run
