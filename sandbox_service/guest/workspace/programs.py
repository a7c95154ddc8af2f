"""Running the toolbox's git and rg, with none of the sandbox's environment or configuration."""

import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from io import BufferedReader
from typing import IO

from ..frames import RpcError
from ..layout import tool
from .context import CHUNK_BYTES, git_dir

GIT_SECONDS = 600
MAX_STDERR_BYTES = 1200

_ENVIRONMENT = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", "GIT_FLUSH": "1"}


class ProgramError(RpcError):
    def __init__(self, status: int, stderr: str) -> None:
        message = f"The sandbox's git or rg ended with status {status}. {stderr}"
        super().__init__("FAILED_PRECONDITION", "PROGRAM_FAILED", message)
        self.status = status
        self.stderr = stderr


class Program:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert isinstance(process.stdout, BufferedReader)
        self.output = process.stdout
        self._process = process
        self.is_stopped = False
        self.has_timed_out = False

    def send(self, data: bytes) -> None:
        assert self._process.stdin
        try:
            os.write(self._process.stdin.fileno(), data)
        except BrokenPipeError:
            raise EOFError from None

    def read_some(self, most: int = CHUNK_BYTES) -> bytes:
        if data := self.output.read1(most):
            return data
        raise EOFError

    def read_field(self) -> bytes:
        """The output up to the next NUL, or to its end."""
        field = b""
        while ahead := self.output.peek():
            if (end := ahead.find(b"\0")) >= 0:
                return field + self.output.read(end + 1)[:-1]
            field += self.output.read(len(ahead))
        return field

    def stop(self, timed_out: bool = False) -> None:
        self.is_stopped = True
        self.has_timed_out |= timed_out
        self._process.kill()


@contextmanager
def running(
    argv: list[str],
    folder: str,
    seconds: int,
    *,
    stdin: IO[bytes] | int = subprocess.DEVNULL,
    variables: dict[str, str] | None = None,
    good_codes: tuple[int, ...] = (0,),
) -> Iterator[Program]:
    """Read the output to its end, or stop the program. Raises ProgramError if it failed."""
    with open(os.memfd_create("stderr"), "w+b") as stderr_file:
        process = subprocess.Popen(
            argv,
            cwd=folder,
            env=_ENVIRONMENT | (variables or {}),
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
        )
        program = Program(process)
        watchdog = threading.Timer(seconds, program.stop, [True])
        try:
            with suppress(EOFError), process:
                try:
                    watchdog.start()
                    yield program
                except EOFError:  # it ended in mid-conversation, and its stderr says why
                    good_codes = ()
                    raise
                except BaseException:
                    process.kill()
                    raise
        finally:
            watchdog.cancel()
        if program.has_timed_out:
            raise RpcError("DEADLINE_EXCEEDED", "TIMEOUT", f"This took more than {seconds} s.")
        if process.returncode not in good_codes and not program.is_stopped:
            stderr_file.seek(0)
            text = stderr_file.read(MAX_STDERR_BYTES).decode(errors="replace").strip()
            raise ProgramError(process.returncode, text)


def git(
    *arguments: str, stdin: IO[bytes] | int = subprocess.DEVNULL, index: str = "index"
) -> AbstractContextManager[Program]:
    """Runs away from the workspace, so that no .gitattributes has a say."""
    folder = git_dir()
    variables = {"GIT_DIR": folder, "GIT_INDEX_FILE": index, "GIT_LITERAL_PATHSPECS": "1"}
    argv = [*tool("git"), *arguments]
    return running(argv, folder, GIT_SECONDS, stdin=stdin, variables=variables)
