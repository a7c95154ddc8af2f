"""A local port whose connections go to a server in a sandbox."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import grpc

from workcell._client.sandbox_connection import SandboxConnection
from workcell._common.channels import CHUNK_BYTES
from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as pb

MAX_PORT = 65535

_log = logging.getLogger("workcell")


@asynccontextmanager
async def forwarding(
    client: SandboxConnection, sandbox_id: str, port: int, local_port: int
) -> AsyncIterator[int]:
    if not (0 < port <= MAX_PORT and 0 <= local_port <= MAX_PORT):
        raise InvalidArgumentError("BAD_PORT", f"A port is a number from 1 to {MAX_PORT}.")
    first = pb.ForwardPortRequest(sandbox_id=sandbox_id, port=port)
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(_carry(client, first, reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)
        task.add_done_callback(lambda _: writer.close())

    server = await asyncio.start_server(accept, "127.0.0.1", local_port)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)


async def _carry(
    client: SandboxConnection,
    first: pb.ForwardPortRequest,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """A TCP connection can't resume, so an outage closes it."""

    async def requests() -> AsyncIterator[pb.ForwardPortRequest]:
        yield first
        with suppress(OSError):
            while data := await reader.read(CHUNK_BYTES):
                yield pb.ForwardPortRequest(data=data)

    call = client.stub.ForwardPort(requests(), metadata=client.metadata)
    try:
        with suppress(OSError):
            async for reply in call:
                writer.write(reply.data)
                await writer.drain()
    except grpc.aio.AioRpcError as error:
        _log.warning("A connection to the sandbox's port %d ended: %s", first.port, error.details())
    finally:
        call.cancel()
