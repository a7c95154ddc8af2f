"""TCP connections on the sandbox's loopback, carried over streams."""

import errno
import socket
import time
from functools import partial

from . import frames
from .channel import Stream
from .frames import RpcError
from .layout import PROXY_PORT
from .loop import Loop, Writer, read

_LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
# On loopback a connection is made or refused at once, unless the server's backlog is full. That of
# Python's http.server holds six, and the kernel would try again only after 1, 3, 7 and 15 s.
_REDIAL_SECONDS = 0.05
_CONNECT_SECONDS = 30
_PROXY_ADDRESS = ("127.0.0.1", PROXY_PORT)
# Connections wait here for their turn, and npm 9 opens one for every package at once.
_PROXY_BACKLOG = 4096


class TcpRelay:
    def __init__(self, loop: Loop, stream: Stream, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._loop = loop
        self._stream = stream
        self._connection = connection
        self._writer = Writer(loop, connection.fileno())
        self._is_reading = self._is_writing = True
        stream.send(frames.STARTED)
        stream.on_credit = self._resume
        stream.on_cancel = self._cancel
        self._resume()
        stream.consume(self._write)

    def _resume(self) -> None:
        wanted = self._is_reading and self._stream.has_credit
        self._loop.on_readable(self._writer.fd, self._read if wanted else None)

    def _read(self) -> None:
        data = read(self._writer.fd, frames.MAX_PAYLOAD_BYTES)
        if data:
            self._stream.send(frames.DATA, data)
        elif data is not None:
            self._stream.send(frames.EOF)
            self._is_reading = False
        self._resume()
        self._close_if_done()

    def _write(self, chunk: bytes) -> None:
        self._writer.write(chunk, partial(self._written, chunk))

    def _written(self, chunk: bytes) -> None:
        self._stream.acknowledge(chunk)
        if self._is_writing and (self._writer.broken or not chunk):
            self._is_writing = False
            try:
                self._connection.shutdown(socket.SHUT_WR)
            except OSError:
                self._writer.broken = True
            self._close_if_done()

    def _cancel(self) -> None:
        """What the service sent before it hung up is still delivered."""
        self._is_reading = False
        self._resume()
        self._write(b"")
        self._close_if_done()

    def _close_if_done(self) -> None:
        if not self._is_reading and not self._is_writing and self._connection.fileno() >= 0:
            self._connection.detach()
            self._writer.abandon()
            self._writer.close()
            self._stream.end({})


class _Dialer:
    """Connects a stream to a port. While a busy server keeps it waiting, other streams go on."""

    def __init__(self, loop: Loop, stream: Stream, port: int) -> None:
        self._loop = loop
        self._stream = stream
        self._port = port
        self._loopbacks = list(_LOOPBACKS)
        self._deadline = time.monotonic() + _CONNECT_SECONDS
        self._connection: socket.socket | None = None
        stream.on_cancel = self._hang_up

    def dial(self) -> None:
        self._hang_up()
        if not self._loopbacks:
            message = (
                f"Nothing in the sandbox accepts connections on port {self._port}. Start the "
                "server first."
            )
            raise RpcError("FAILED_PRECONDITION", "PORT_CLOSED", message)
        if time.monotonic() > self._deadline:
            message = f"The server on port {self._port} has too many connections waiting."
            raise RpcError("RESOURCE_EXHAUSTED", "SANDBOX_BUSY", message)
        family, host = self._loopbacks[0]
        try:
            self._connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            self._connection.connect((host, self._port))
        except BlockingIOError:
            pass
        except OSError:
            self._dial_next()
            return
        assert self._connection
        self._loop.on_writable(self._connection.fileno(), lambda: self._stream.attempt(self._check))
        self._loop.after(_REDIAL_SECONDS, self._redial)
        self._check()

    def _check(self) -> None:
        """Connecting again tells how the first try stands."""
        assert self._connection
        code = self._connection.connect_ex((self._loopbacks[0][1], self._port))
        if code in (0, errno.EISCONN):
            TcpRelay(self._loop, self._stream, self._release(self._connection))
        elif code != errno.EALREADY:
            self._dial_next()

    def _dial_next(self) -> None:
        del self._loopbacks[0]
        self.dial()

    def _redial(self) -> None:
        waiting = self._connection
        self._stream.attempt(self._check)  # A server may accept only one connection.
        if self._connection is waiting:
            self._stream.attempt(self.dial)

    def _hang_up(self) -> None:
        if self._connection:
            self._release(self._connection).close()

    def _release(self, connection: socket.socket) -> socket.socket:
        self._loop.cancel(self._redial)
        self._loop.on_writable(connection.fileno(), None)
        self._connection = None
        return connection


class Tunnels:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._proxy: socket.socket | None = None

    def connect(self, stream: Stream, port: int) -> None:
        _Dialer(self._loop, stream, port).dial()

    def accept(self, stream: Stream) -> None:
        """Gives the stream the proxy's next connection, so the service sets the pace."""
        try:
            proxy = self._proxy or socket.create_server(_PROXY_ADDRESS, backlog=_PROXY_BACKLOG)
        except OSError:
            raise RpcError("FAILED_PRECONDITION", "PORT_TAKEN", "A command has the port.") from None
        self._proxy = proxy
        proxy.setblocking(False)
        stop_waiting = stream.on_cancel = partial(self._loop.on_readable, proxy.fileno(), None)

        def take() -> None:
            stop_waiting()
            TcpRelay(self._loop, stream, proxy.accept()[0])

        self._loop.on_readable(proxy.fileno(), partial(stream.attempt, take))
