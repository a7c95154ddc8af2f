"""Lets a test cut a service off from the Docker Engine."""

import asyncio
from contextlib import closing, suppress

from tests.support.sandboxes import MIB


class EngineRelay:
    """A socket in front of the engine, which can go away while the engine runs on."""

    def __init__(self, path, engine):
        self.path = path
        self._target = engine.api.get_adapter(engine.api.base_url).socket_path
        self._writers = []

    async def start(self):
        self._server = await asyncio.start_unix_server(self._relay, self.path)

    def stop(self):
        self._server.close()
        for writer in self._writers:
            writer.close()

    async def _relay(self, reader, writer):
        far_reader, far_writer = await asyncio.open_unix_connection(self._target)
        self._writers += [writer, far_writer]
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError), closing(writer):
            while data := await reader.read(MIB):
                writer.write(data)
