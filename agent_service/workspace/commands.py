"""Runs one command in a sandbox, and shows its output live."""

import codecs
from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from agent_service.journal.journal import Journal
from agent_service.journal.live import LiveStream
from agent_service.journal.metadata import CommandSummary
from agent_service.text import head_and_tail, valid_text
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.terminal import render
from workcell._client.commands import Completed
from workcell._common.network_advice import network_causes
from workcell._server.masking import Masker, StreamMasker
from workcell._server.offloading import offload_if_large, offload_if_long
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

MAX_OUTPUT_BYTES = 4 * 1024 * 1024
# Where the sandbox cuts a longer output. The mark parts two half lines, and shows half a secret up.
HEAD_BYTES = 3 * 1024 * 1024
CUT_MARK = "…\n…"
REPORTED_CHARS = 6000
SUMMARISED_CHARS = 300
LIVE_PIECE_CHARS = 64 * 1024
_PLAIN_FAILURES = (1, 128)  # the second is git's
_ENDINGS = {
    sandbox_pb.EXIT_REASON_TIMEOUT: "it ran past its timeout, and was killed",
    sandbox_pb.EXIT_REASON_KILLED: "a signal ended it",
    sandbox_pb.EXIT_REASON_OUT_OF_MEMORY: "it ran out of memory",
    sandbox_pb.EXIT_REASON_PROCESS_LIMIT: "it hit the limit on processes",
    sandbox_pb.EXIT_REASON_DISK_LIMIT: "it hit the limit on disk space",
    sandbox_pb.EXIT_REASON_CPU_LIMIT: "it used up its CPU time",
}

OnOutput = Callable[[bytes, bool], Awaitable[None]]
"""Takes the next bytes, and whether they are of stderr."""
Producer = Callable[[OnOutput], Awaitable[sandbox_pb.Exit]]


@dataclass(frozen=True)
class CommandResult:
    output: str
    """Both streams, in the order written, as a terminal would show them, and masked."""
    exit: sandbox_pb.Exit

    @property
    def passed(self) -> bool:
        return self.exit.code == 0 and self.exit.reason == sandbox_pb.EXIT_REASON_EXITED

    def text(self) -> str:
        causes = (f"[{cause}]" for cause in network_causes(self.exit, self.output))
        lines = [self.output.removesuffix("\n"), *causes, _exit_line(self.exit)]
        return "\n".join(filter(None, lines))

    def summary(self, command: str) -> CommandSummary:
        line = valid_text(command[:SUMMARISED_CHARS])
        return CommandSummary(line=line, passed=self.passed, is_silent="\n" not in self.text())

    def report(self, command: str) -> pb.CommandRun:
        return pb.CommandRun(
            command=command,
            passed=self.passed,
            exit_code=self.exit.code,
            reason=self.exit.reason,
            output=head_and_tail(self.output if self.passed else self.text(), REPORTED_CHARS),
            duration=self.exit.duration,
        )


Ran = TypeVar("Ran", CommandResult, Completed)


async def with_second_try(
    run: Callable[[sandbox_pb.ExecRequest], Awaitable[Ran]], request: sandbox_pb.ExecRequest
) -> Ran:
    """For our own commands that use the network, and are safe to repeat.

    A command outlives a restart of the sandbox service, but its connections do not.
    """
    ran = await run(deepcopy(request))  # running it moves its offset
    if ran.exit.reason == sandbox_pb.EXIT_REASON_EXITED and ran.exit.code in _PLAIN_FAILURES:
        request.exec_id += "-again"
        ran = await run(request)
    return ran


async def run_command(
    journal: Journal,
    sandbox: SandboxHandle,
    request: sandbox_pb.ExecRequest,
    call_id: str = "",
    agent: str = "",
) -> CommandResult:
    request.max_output_bytes = MAX_OUTPUT_BYTES
    return await gather_output(journal, partial(sandbox.exec, request), call_id, agent)


async def gather_output(
    journal: Journal, produce: Producer, call_id: str, agent: str
) -> CommandResult:
    """Masks the output, and shows it to the caller as it comes."""
    with journal.live(agent) as live:
        return await _gather(produce, journal.masker, live, call_id)


async def _gather(
    produce: Producer, masker: Masker, live: LiveStream, call_id: str
) -> CommandResult:
    decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
    maskers = [StreamMasker(masker) for _ in range(2)]
    pieces: list[tuple[bool, str]] = []
    tail: list[tuple[bytes, bool]] = []
    head_room = HEAD_BYTES

    def show(text: str, stderr: bool) -> None:
        for start in range(0, len(text), LIVE_PIECE_CHARS):
            piece = text[start : start + LIVE_PIECE_CHARS]
            live.write(pb.ToolOutput(call_id=call_id, text=piece, stderr=stderr))

    async def take(data: bytes, stderr: bool, final: bool = False) -> None:
        if text := decoders[stderr].decode(data, final):
            pieces.append((stderr, text))
            show(await offload_if_long(maskers[stderr].feed, text), stderr)

    async def on_output(data: bytes, stderr: bool) -> None:
        nonlocal head_room
        await take(data[:head_room], stderr)
        if rest := data[head_room:]:
            tail.append((rest, stderr))
        head_room = max(head_room - len(data), 0)

    ending = await produce(on_output)
    if tail and ending.dropped_bytes:
        await take(CUT_MARK.encode(), tail[0][1])
    for data, stderr in tail:
        await take(data, stderr)
    for stderr in (False, True):
        await take(b"", stderr, final=True)
        show(maskers[stderr].flush(), stderr)
    shown = await offload_if_large(HEAD_BYTES - head_room, _as_shown, pieces, masker)
    return CommandResult(shown, ending)


def _as_shown(pieces: list[tuple[bool, str]], masker: Masker) -> str:
    """Masked twice: a redrawn line can cover half of a secret, or put one together."""
    streams = [
        iter(masker.pieces([text for stderr, text in pieces if stderr == wanted]))
        for wanted in (False, True)
    ]
    return masker.text(render("".join(next(streams[stderr]) for stderr, _ in pieces)))


def _exit_line(ending: sandbox_pb.Exit) -> str:
    """Says nothing of a plain success."""
    lines = []
    if ending.dropped_bytes:
        lines.append(f"[{ending.dropped_bytes:,} bytes from the middle of the output were dropped]")
    if ending.refused_hosts:
        lines.append(f"[the sandbox may not reach: {', '.join(ending.refused_hosts)}]")
    if why := _ENDINGS.get(ending.reason):
        lines.append(f"[exit code {ending.code}: {why}]")
    elif ending.code:
        lines.append(f"[exit code {ending.code}]")
    return "\n".join(lines)
