"""A company's proxy, on loopback. It takes every name to mean this machine, and leaves it never."""

import asyncio
import base64
import re
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

PASSWORD = "pr0xy/p@ss:word"
TOKEN = base64.b64encode(f"staff:{PASSWORD}".encode())


@asynccontextmanager
async def company_proxy(ports, tls=None):
    """It connects only to these ports, and obeys every request of a connection.

    `leads_to` maps a port that it is asked for to the ones that its next connections get.
    """
    asked, writers, leads_to = [], [], {}

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def serve(reader, writer):
        writers.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            while await answer(await reader.readuntil(b"\r\n\r\n"), reader, writer):
                pass
        writer.close()

    async def answer(head, reader, writer):
        method, target, _ = head.decode().split(" ", 2)
        asked.append(f"{method} {target}")
        url = urlsplit(target if "://" in target else f"//{target}")
        port = leads_to[url.port].pop(0) if leads_to.get(url.port) else url.port
        has_password = b"Proxy-Authorization: Basic %s\r\n" % TOKEN in head
        if not has_password or port not in ports or url.path == "/blocked":
            status = 407 if not has_password else 403 if port in ports else 503
            # Its error pages quote the request, as some real ones do.
            writer.write(
                b"HTTP/1.1 %d No\r\nContent-Length: %d\r\n\r\n" % (status, len(head)) + head
            )
            return True
        server_reader, server = await asyncio.open_connection("127.0.0.1", port)
        writers.append(server)
        if method == "CONNECT":
            writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            await asyncio.gather(pipe(reader, server), pipe(server_reader, writer))
            return False
        head = head.replace(f"http://{url.netloc}".encode(), b"", 1)
        head = re.sub(rb"Proxy-Authorization:.*\n", b"Connection: close\r\n", head)
        length = re.search(rb"(?i)content-length: (\d+)", head)
        server.write(head + await reader.readexactly(int(length[1]) if length else 0))
        writer.write(await server_reader.read())
        return True

    listener = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    url = f"http{'s' if tls else ''}://staff:{quote(PASSWORD, safe='')}@{address}"
    try:
        yield SimpleNamespace(
            asked=asked,
            leads_to=leads_to,
            address=address,
            variables={"https_proxy": url, "http_proxy": url, "no_proxy": "nothing.invalid"},
        )
    finally:
        listener.close()
        for writer in writers:
            writer.transport.abort()
