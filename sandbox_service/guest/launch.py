"""Turns a request into a running process and the descriptors that lead to it."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Callable

from . import frames, kernel
from .frames import TYPE_CHECKING, RpcError
from .layout import WORKSPACE
from .output import unnamed_file
from .processes import Processes

if TYPE_CHECKING:
    from sandbox_service import messages

    from .accounts import Account

# Linux refuses an argument of 128 KiB, so a longer script is read from a descriptor.
_MAX_SCRIPT_ARGUMENT_BYTES = 100_000
_SCRIPT_FD = 9


def find_program(name: str, env: dict[str, str]) -> str | None:
    if "/" in name:
        return name
    paths = (os.path.join(folder, name) for folder in env.get("PATH", "").split(":"))
    return next((p for p in paths if os.access(p, os.X_OK) and not os.path.isdir(p)), None)


def find_shell(env: dict[str, str]) -> str | None:
    search = {"PATH": env.get("PATH", "") + ":/bin"}
    return find_program("bash", search) or find_program("sh", search)


def resize_terminal(fd: int, size: list[int]) -> None:
    import termios

    termios.tcsetwinsize(fd, (size[0], size[1]))


class Launch:
    """Raises OSError if the program can't be started."""

    def __init__(
        self,
        processes: Processes,
        tag: int,
        request: messages.Exec,
        env: dict[str, str],
        shell: str,
        stdin: io.FileIO | None,
    ) -> None:
        self.outputs: dict[int, int] = {}  # The frame kind of each descriptor to read.
        self.input: int | None = None
        self._actions: list[tuple[int | str, ...]] = []
        self._for_child: list[int] = []
        account = _account_of(request["user"]) if request["user"] else None
        if account and "HOME" not in request["env"] and account.uid:
            env = env | {"HOME": account.home}
        folder = _enter(request["cwd"])
        try:
            if request["terminal"]:
                self._open_terminal(request["terminal"])
            else:
                self._open_pipes(request["open_stdin"], stdin)
            argv = request["argv"] or self._shell_argv(shell, request)
            program = find_program(argv[0], env) if request["argv"] else shell
            if program is None:
                raise OSError(errno.ENOENT, "command not found", argv[0])

            def spawn() -> int:
                whole_env, has_terminal = env | {"PWD": folder}, bool(request["terminal"])
                return processes.spawn(tag, program, argv, whole_env, self._actions, has_terminal)

            if account:  # Or it could not open its terminal, or /dev/stdout.
                for fd in self._for_child:
                    os.fchown(fd, account.uid, -1)
            is_restricted = account or request["read_only"]
            self.pid = (
                _restricted(spawn, account, request["read_only"]) if is_restricted else spawn()
            )
        except Exception:
            self._for_child += [*self.outputs, *filter(None, [self.input])]
            raise
        finally:
            os.chdir("/")
            for fd in self._for_child:
                os.close(fd)

    def _give(self, fd: int, number: int) -> None:
        self._for_child.append(fd)
        self._actions.append((os.POSIX_SPAWN_DUP2, fd, number))

    def _open_pipes(self, open_stdin: bool, stdin: io.FileIO | None) -> None:
        if open_stdin:
            reader, self.input = os.pipe()
            self._give(reader, 0)
        elif stdin:
            stdin.seek(0)
            self._give(os.dup(stdin.fileno()), 0)
        else:  # Not an empty pipe: ripgrep would search that, and not the folder.
            self._actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        for number, kind in ((1, frames.DATA), (2, frames.STDERR)):
            reader, writer = os.pipe()
            self.outputs[reader] = kind
            self._give(writer, number)

    def _open_terminal(self, size: list[int]) -> None:
        controller, terminal = os.openpty()
        self._for_child.append(terminal)
        self.outputs[controller] = frames.DATA
        self.input = os.dup(controller)
        resize_terminal(controller, size)
        # Opened by name in the new session, it becomes the controlling terminal.
        self._actions += [
            (os.POSIX_SPAWN_OPEN, 0, os.ttyname(terminal), os.O_RDWR, 0),
            (os.POSIX_SPAWN_DUP2, 0, 1),
            (os.POSIX_SPAWN_DUP2, 0, 2),
        ]

    def _shell_argv(self, shell: str, request: messages.Exec) -> list[str]:
        script = request["command"]
        if len(encoded := script.encode()) > _MAX_SCRIPT_ARGUMENT_BYTES:
            with unnamed_file() as file:
                file.write(encoded)
                self._give(os.dup(file.fileno()), _SCRIPT_FD)
            script = f". /proc/self/fd/{_SCRIPT_FD}"
        return [os.path.basename(shell), "-lc" if request["login_shell"] else "-c", "--", script]


def _enter(cwd: str) -> str:
    folder = os.path.normpath(os.path.join(WORKSPACE, cwd))
    try:
        os.chdir(folder)
    except OSError as error:
        message = f"Can't run in {folder}: {error.strerror}. Set cwd to a folder of the sandbox."
        raise RpcError("INVALID_ARGUMENT", "BAD_CWD", message) from None
    return folder


def _account_of(user: str) -> Account:
    from .accounts import FILES, find_account, read_file

    if account := find_account(user, *map(read_file, FILES)):
        return account
    message = f"The sandbox has no user or group {user!r}. Add it, or give a number."
    raise RpcError("INVALID_ARGUMENT", "BAD_USER", message)


def _restricted(spawn: Callable[[], int], account: Account | None, is_read_only: bool) -> int:
    """Spawns from a thread of its own, since the restrictions can never be lifted."""
    import threading

    outcome: list[int | Exception] = []

    def restrict_and_spawn() -> None:
        try:
            if account:
                kernel.become(account.uid, account.gid, account.groups)
            if is_read_only:
                kernel.forbid_writes()
            outcome.append(spawn())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=restrict_and_spawn)
    try:
        thread.start()
    except RuntimeError:
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
    thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
