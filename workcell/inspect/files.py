"""Reads and writes a sandbox's files, anywhere and as any user, with Python's own errors."""

import errno
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager

from inspect_ai.util import OutputLimitExceededError, SandboxEnvironmentLimits

from workcell._client.commands import Completed
from workcell._client.sandbox import Sandbox
from workcell.errors import WorkcellError
from workcell.inspect.commands import MAX_OUTPUT_BYTES, inspect_errors, run_helper

# Room for an error's text beside a file's content.
ERROR_BYTES = 8192

# BusyBox's head calls a folder an I/O error, and its cat does not.
_READ = 'if [ -d "$1" ]; then cat -- "$1"; else head -c "$2" -- "$1"; fi'
_WRITE = 'mkdir -p -- "$2" && tee -- "$1" >/dev/null'
# As Linux's tools word them. Inspect tells a model about a PermissionError, and fails the sample
# on a plain OSError, so a read-only file system is one too.
_ERRORS = {
    "No such file or directory": errno.ENOENT,
    "Permission denied": errno.EACCES,
    "Read-only file system": errno.EACCES,
    "Is a directory": errno.EISDIR,
    "Not a directory": errno.ENOTDIR,
    "File exists": errno.ENOTDIR,
}
_CAUSES = {
    "FILE_NOT_FOUND": "No such file or directory",
    "FILE_ACCESS": "Permission denied",
    "NOT_A_DIRECTORY": "Not a directory",
}


async def read(sandbox: Sandbox, path: str, user: str) -> bytes:
    """With no user, it reads as the sandbox's own."""
    limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
    if user:
        cap = min(limit + ERROR_BYTES, MAX_OUTPUT_BYTES)
        done = await run_helper(
            sandbox, _READ, path, str(limit + 1), user=user, max_output_bytes=cap
        )
        _check(done, path)
        data, is_cut = done.stdout, bool(done.exit.dropped_bytes)
    else:
        with _os_errors(path):
            data = await sandbox.read_file(path, max_bytes=limit + 1, allow_outside_workspace=True)
        is_cut = False
    if is_cut or len(data) > limit:
        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
    return data


async def write(sandbox: Sandbox, path: str, content: str | bytes, user: str) -> None:
    """WriteFile would replace the file. This writes into it, and so keeps its owner and links."""
    folder = posixpath.dirname(path)
    _check(await run_helper(sandbox, _WRITE, path, folder, stdin=content, user=user), path)


def _check(done: Completed, path: str) -> None:
    if done.exit.code:
        said = done.stderr.decode(errors="replace").strip()
        cause = said.rpartition(": ")[2]
        if cause in _ERRORS:
            raise OSError(_ERRORS[cause], cause, path)
        raise OSError(errno.EIO, said or f"It failed with exit code {done.exit.code}", path)


@contextmanager
def _os_errors(path: str) -> Iterator[None]:
    try:
        with inspect_errors():
            yield
    except WorkcellError as error:
        cause = _CAUSES.get(error.reason)
        if error.reason == "NOT_A_FILE" and error.message.endswith("is a folder, not a file."):
            cause = "Is a directory"
        raise OSError(_ERRORS.get(cause or "", errno.EIO), cause or error.message, path) from error
