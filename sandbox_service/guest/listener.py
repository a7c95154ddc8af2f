"""Where a relay reaches the guest, on platforms whose standard streams can't be the channel.

Commands run as the guest's user, so a socket file could be opened or replaced by them. A port that
is bound before the first command can't be replaced, and a key decides who is heard on it. Unlike an
abstract Unix socket it carries no descriptors, whose closing a command could make block.
"""

import hashlib
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .loop import Loop, read
from .relay import ADDRESS, ADMITTED, KEY_BYTES

# Of the connections that have shown no key yet, the oldest gives way. A relay then tries again.
_MAX_WAITING = 16
_BACKLOG = 1024


class Listener:
    """It knows only the key's hash, as commands can read the guest's arguments."""

    def __init__(self, loop: Loop, key_hash: str, on_admitted: Callable[[int], None]) -> None:
        self._loop = loop
        self._key_hash = key_hash
        self._on_admitted = on_admitted
        self._waiting: dict[socket.socket, bytes] = {}  # With as much of a key as each has sent.
        self._server = socket.create_server(ADDRESS, backlog=_BACKLOG)
        self._server.setblocking(False)
        loop.on_readable(self._server.fileno(), self._accept)

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._server.accept()
            connection.setblocking(False)
            self._waiting[connection] = b""
            self._loop.on_readable(connection.fileno(), partial(self._read_key, connection))
        if len(self._waiting) > _MAX_WAITING:
            self._release(next(iter(self._waiting))).close()

    def _read_key(self, connection: socket.socket) -> None:
        data = read(connection.fileno(), KEY_BYTES - len(self._waiting[connection]))
        key = self._waiting[connection] = self._waiting[connection] + (data or b"")
        if data == b"" or len(key) == KEY_BYTES:
            with self._release(connection), suppress(ConnectionError):
                if hashlib.sha256(key).hexdigest() == self._key_hash:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    connection.send(ADMITTED)
                    self._on_admitted(connection.detach())

    def _release(self, connection: socket.socket) -> socket.socket:
        del self._waiting[connection]
        self._loop.on_readable(connection.fileno(), None)
        return connection
