"""TCP connections on the sandbox's loopback, carried over streams."""

import socket
from functools import partial

from . import frames
from .channel import Stream
from .frames import RpcError
from .layout import PROXY_PORT
from .loop import Loop, Writer, read

# On loopback a connection is made or refused at once, unless the server's backlog is full.
_CONNECT_SECONDS = 0.2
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


class Tunnels:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._proxy: socket.socket | None = None

    def connect(self, stream: Stream, port: int) -> None:
        for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            try:
                connection = socket.socket(family)
                connection.settimeout(_CONNECT_SECONDS)
                connection.connect((host, port))
            except OSError:
                continue
            TcpRelay(self._loop, stream, connection)
            return
        raise RpcError(
            "FAILED_PRECONDITION",
            "PORT_CLOSED",
            f"Nothing in the sandbox accepts connections on port {port}. Start the server first.",
        )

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
