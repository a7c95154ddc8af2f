"""Runs one command in a sandbox, and shows its output live."""

import codecs
from dataclasses import dataclass

from agent_service.sandboxes import Sandbox
from agent_service.tasks.journal import Journal
from agent_service.tools.output import exit_line, head_and_tail
from workcell.agent import v1 as pb
from workcell.masking import StreamMasker
from workcell.sandbox import v1 as sandbox_pb

MAX_OUTPUT_BYTES = 4 * 1024 * 1024
REPORTED_CHARS = 6000
LIVE_PIECE_CHARS = 64 * 1024


@dataclass(frozen=True)
class Ran:
    output: str
    """Both streams, in the order written."""
    exit: sandbox_pb.Exit

    @property
    def passed(self) -> bool:
        return self.exit.code == 0 and self.exit.reason == sandbox_pb.EXIT_REASON_EXITED

    def text(self) -> str:
        return "\n".join(filter(None, [self.output.removesuffix("\n"), exit_line(self.exit)]))

    def report(self, command: str) -> pb.CommandRun:
        return pb.CommandRun(
            command=command,
            passed=self.passed,
            exit_code=self.exit.code,
            reason=self.exit.reason,
            output=head_and_tail(self.output if self.passed else self.text(), REPORTED_CHARS),
            duration=self.exit.duration,
        )


async def run_command(
    journal: Journal,
    sandbox: Sandbox,
    request: sandbox_pb.ExecRequest,
    call_id: str = "",
    agent: str = "",
) -> Ran:
    decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
    maskers = [StreamMasker(journal.masker) for _ in range(2)]
    pieces: list[str] = []

    def show(text: str, stderr: bool) -> None:
        pieces.append(text)
        for start in range(0, len(text), LIVE_PIECE_CHARS):
            piece = text[start : start + LIVE_PIECE_CHARS]
            output = pb.ToolOutput(call_id=call_id, text=piece, stderr=stderr)
            journal.show(pb.Event(tool_output=output, parent_call_id=agent))

    def on_output(data: bytes, stderr: bool) -> None:
        show(maskers[stderr].feed(decoders[stderr].decode(data)), stderr)

    request.max_output_bytes = MAX_OUTPUT_BYTES
    ending = await sandbox.exec(request, on_output)
    for stderr in (False, True):
        rest = maskers[stderr].feed(decoders[stderr].decode(b"", final=True))
        show(rest + maskers[stderr].flush(), stderr)
    return Ran("".join(pieces), ending)
