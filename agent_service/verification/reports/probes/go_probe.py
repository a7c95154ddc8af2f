"""Stands in for `go test`, and has it start each package's tests through go_package_probe."""

import os
import re
import shlex

from .main import command_for
from .record import Record
from .relay import ask, exit_like, hand_over, relay

# These run no tests, or need the output or `-exec` for themselves.
_LEFT_ALONE = re.compile(
    r"(?:^| )--?(?:test\.)?(?:(?:c|n|i|h|help|list|bench|fuzz|exec)(?:[ =]|$)|run[ =]\^\$(?: |$))"
)
_UNBUILT = re.compile(rb"FAIL(?:\t|\\t)(\S+) \[(?:build|setup) failed\]")


def main(go: str, *arguments: str) -> int:
    # `-C folder` may stand before the subcommand or after it, and must be the first flag.
    start = re.match(r"(-C[=\0][^\0]*\0)?test\0(-C[=\0][^\0]*\0)?", "\0".join([*arguments, ""]))
    if not start:
        hand_over([go, *arguments])
    folder = (start[1] or start[2] or "").split("\0")[:-1]
    rest = arguments[start[0].count("\0") :]
    settings = ask([go, *folder, "env", "GOFLAGS", "GOARCH"]).split()
    own = rest[: rest.index("-args")] if "-args" in rest else rest
    if _LEFT_ALONE.search(" ".join([*own, *settings])) or "wasm" in settings:
        hand_over([go, *arguments])

    record = Record.start("go test")
    unbuilt: list[str] = []

    def note(line: bytes) -> bytes:
        unbuilt.extend(map(os.fsdecode, _UNBUILT.findall(line)))
        return line

    wrapper = shlex.join([*command_for("go_package_probe"), record.path])
    code = relay([go, *folder, "test", f"-exec={wrapper}", *rest], note)
    listing = [go, *folder, "list", "-e", "-find", "-f", "{{.Dir}}", *unbuilt]
    broken = ask(listing).splitlines() if unbuilt else []
    if code and not broken and not record.has_results():  # as when go.mod can't be read
        broken = [""]
    for package in broken:
        record.write("errors", package and f"{package}/", "", "")
    if code >= 0:
        record.end(stopped=bool(unbuilt or broken))
    return exit_like(code)
