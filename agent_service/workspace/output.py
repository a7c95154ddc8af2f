"""How output reads to the model."""

import re

from workcell.sandbox import v1 as sandbox_pb

_ENDINGS = {
    sandbox_pb.EXIT_REASON_TIMEOUT: "it ran past its timeout, and was killed",
    sandbox_pb.EXIT_REASON_KILLED: "a signal ended it",
    sandbox_pb.EXIT_REASON_OUT_OF_MEMORY: "it ran out of memory",
    sandbox_pb.EXIT_REASON_PROCESS_LIMIT: "it hit the limit on processes",
    sandbox_pb.EXIT_REASON_DISK_LIMIT: "it hit the limit on disk space",
    sandbox_pb.EXIT_REASON_CPU_LIMIT: "it used up its CPU time",
}
_FAILED = re.compile(r"\n\[exit code [^\n]*\]\Z")
_LAST_LINE_CHARS = 300


def exit_line(ending: sandbox_pb.Exit) -> str:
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


def failure_in(output: str) -> str:
    """The output of a command that failed and said why. A silent one may be a `grep` or `test`."""
    return output if _FAILED.search(output[-_LAST_LINE_CHARS:]) else ""
