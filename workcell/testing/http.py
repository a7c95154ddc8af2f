"""Just enough HTTP/1.1 to stream a reply, and to break off in the ways that real servers do."""

import asyncio
import json
import socket
import struct
from dataclasses import dataclass
from typing import Any

import h11

MAX_BODY_BYTES = 64 * 1024 * 1024
_READ_BYTES = 256 * 1024


@dataclass
class Exchange:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def start(self, status: int, content_type: str, retry_after: float | str | None = None) -> None:
        lines = [f"HTTP/1.1 {status} ", f"Content-Type: {content_type}"]
        if retry_after is not None:
            lines.append(f"Retry-After: {str(retry_after).removesuffix('.0')}")
        self.writer.write("\r\n".join([*lines, "Transfer-Encoding: chunked", "", ""]).encode())

    async def send(self, data: bytes, *, last: bool = False) -> None:
        chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
        self.writer.write(chunk + b"0\r\n\r\n" * last)
        await self.writer.drain()

    async def reply(self, status: int, value: Any, retry_after: float | str | None = None) -> None:
        self.start(status, "application/json", retry_after)
        await self.send(json.dumps(value).encode(), last=True)

    async def refuse(self, status: int, message: str) -> None:
        await self.reply(status, {"error": {"code": status, "message": message}})

    def reset(self) -> None:
        linger_off = struct.pack("ii", 1, 0)
        self.writer.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, linger_off
        )
        self.writer.transport.abort()


async def receive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Exchange | None:
    """The connection's next request, or None at its end."""
    parser = h11.Connection(h11.SERVER)
    exchange = Exchange("", "", {}, b"", reader, writer)
    body = bytearray()
    while len(body) <= MAX_BODY_BYTES:
        match event := parser.next_event():
            case h11.Request():
                exchange.method = event.method.decode()
                exchange.path = event.target.decode("latin-1").partition("?")[0]
                exchange.headers = {k.decode(): v.decode("latin-1") for k, v in event.headers}
                if parser.they_are_waiting_for_100_continue:
                    writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            case h11.Data():
                body += event.data
            case h11.EndOfMessage():
                exchange.body = bytes(body)
                return exchange
            case h11.ConnectionClosed():
                return None
            case _:
                parser.receive_data(await reader.read(_READ_BYTES))
    await exchange.refuse(413, "The request is too large.")
    return None
