"""Stands in for `cargo test`, and names each test program's results by its source file."""

import mmap
import os
import re
from contextlib import suppress

from .libtest import Libtest, ShortOutput, plain
from .record import Record
from .relay import ask, exit_like, hand_over, relay

_SUBCOMMAND = re.compile(r"(\+\S+\0)?(--(config|color)\0[^\0]*\0|-[^\0]*\0)*(test|t)\0")
_LEFT_ALONE = re.compile(r" (--no-run|--list|--help|-h|--format[ =](json|junit)) ")
_QUIET = ("-q", "--quiet")
_RUNNING = re.compile(r" +Running (?:.* \((.+)\)|`(?:\S+=\S* )*(\S+/deps/\S+?)(?: .*)?`)$")
_STATUS = re.compile(
    r" +(Compiling|Finished|Running|Doc-tests|Download\w+|Updating|Locking|Adding|Blocking) "
)
_DOCTEST = re.compile(r"(.+?) - (.*?) ?\(line \d+\)")


def main(cargo: str, *arguments: str) -> int:
    if not _SUBCOMMAND.match("\0".join([*arguments, ""])) or _LEFT_ALONE.search(
        f" {' '.join(arguments)} "
    ):
        hand_over([cargo, *arguments])
    # The short output has no names, so it is made here from the long one.
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    is_quiet = any(flag in own for flag in _QUIET)
    text = "\0".join(["", *arguments])
    text, short_flags = re.subn(r"\0(-q|--quiet|--format[=\0]terse)(?=\0|$)", "", text)

    record, libtest, short = Record.start("cargo test"), Libtest(), ShortOutput()
    programs: list[str] = []

    def read_stdout(line: bytes) -> bytes:
        libtest.read(plain(line))
        return short.convert(line) if short_flags else line

    def read_stderr(line: bytes) -> bytes:
        if (running := _RUNNING.match(plain(line))) and _uses_libtest(running[1] or running[2]):
            programs.append(running[1] or running[2])
        return b"" if is_quiet and _STATUS.match(plain(line)) else line

    code = relay([cargo, *text.split("\0")[1:]], read_stdout, read_stderr)
    _write(record, libtest, programs, _workspace_root(cargo, own), code)
    if code >= 0:  # cargo stops at the first program that fails.
        record.end(stopped=code != 0)
    return exit_like(code)


def _write(record: Record, libtest: Libtest, programs: list[str], root: str, code: int) -> None:
    # The streams are read apart, so only their order says which results are which program's.
    crates = (_crate_root(program, root) for program in programs)
    has_failures = False
    for run in libtest.runs:
        crate = next(crates, "")
        for name, outcome in run.outcomes(has_failed=code != 0):
            has_failures |= outcome == "failed"
            if doctest := _DOCTEST.match(name):
                file = os.path.join(root, doctest[1])
                record.write(outcome, file, f"{doctest[2]} (doctest)".lstrip(), file)
            else:
                record.write(outcome, crate, name, _module_file(crate, name))
        if not run.has_ended and not code:
            record.write("enter", crate or "A test program")
    if code and not has_failures:
        record.write("errors", "", "", "")


def _uses_libtest(program: str) -> bool:
    """One with `harness = false` prints what it likes."""
    with suppress(OSError, ValueError), open(program, "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(b"test result: ") >= 0
    return True


def _workspace_root(cargo: str, arguments: tuple[str, ...]) -> str:
    toolchain = [each for each in arguments[:1] if each.startswith("+")]
    manifest = re.findall(r"--manifest-path[=\0][^\0]+", "\0".join(arguments))
    command = [cargo, *toolchain, "locate-project", "--workspace", "--message-format=plain"]
    found = ask([*command, *(each.replace("\0", "=") for each in manifest)])
    return os.path.dirname(found) or os.getcwd()


def _crate_root(program: str, root: str) -> str:
    """It is the first source in the compiler's list, which is beside the program."""
    with suppress(OSError), open(f"{program}.d", errors="replace") as sources:
        if first := re.search(r": ((?:\\ |\S)+)", sources.readline()):
            return os.path.normpath(os.path.join(root, first[1].replace("\\ ", " ")))
    return os.path.basename(program).rpartition("-")[0]


def _module_file(crate: str, test: str) -> str:
    modules = test.split("::")[:-1]
    for depth in range(len(modules), 0, -1):
        stem = os.path.join(os.path.dirname(crate), *modules[:depth])
        for file in (f"{stem}.rs", f"{stem}/mod.rs"):
            if os.path.isfile(file):
                return file
    return crate
