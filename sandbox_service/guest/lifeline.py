"""The guest's connection to the keeper of its pod. Each learns from it that the other is done."""

import os
import signal
import socket
import time
from contextlib import suppress

from .layout import KEEPER_PORT
from .loop import Loop

ADDRESS = ("127.0.0.1", KEEPER_PORT)
_CONNECT_SECONDS = 120
_RETRY_SECONDS = 0.02


class Lifeline:
    def __init__(self, loop: Loop) -> None:
        """It blocks until the keeper listens, which is before any command can."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        while (connection := socket.socket()).connect_ex(ADDRESS):
            connection.close()
            if time.monotonic() > deadline:
                raise SystemExit("The pod's keeper did not start.")
            time.sleep(_RETRY_SECONDS)
        self._connection = connection
        loop.on_readable(connection.fileno(), _end)

    def report(self, keeps_files: bool, seconds: float) -> None:
        """How long the files are wanted, should the guest end while no service is there."""
        with suppress(OSError):
            self._connection.sendall(f"{keeps_files:d} {seconds:f}\n".encode())


def _end() -> None:
    """The keeper takes the closed connection to mean that nothing writes any more."""
    if os.getpid() == 1:
        with suppress(OSError):
            os.kill(-1, signal.SIGKILL)
    os._exit(0)
