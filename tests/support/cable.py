"""A connection to a service that breaks when a test says so."""

import asyncio
from contextlib import suppress


class Cable:
    """A TCP relay that a test can cut."""

    def __init__(self, target):
        self._target = target.split(":")
        self._ends = []
        self.cut_before = None  # bytes from the service that never arrive

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        while self._ends:
            self._ends.pop().transport.abort()

    async def _relay(self, from_client, to_client):
        from_service, to_service = await asyncio.open_connection(*self._target)
        self._ends += [to_client, to_service]

        async def carry(reader, writer):
            with suppress(OSError):
                while data := await reader.read(65536):
                    if writer is to_client and self.cut_before and self.cut_before in data:
                        self.cut_before = None
                        self.cut()
                        break
                    writer.write(data)

        await asyncio.gather(carry(from_client, to_service), carry(from_service, to_client))
