"""A task as one blocking call, for a job queue, cron or a script."""

import asyncio
from collections.abc import Iterable
from typing import Any

from workcell._client.client_tools import Function
from workcell._client.launcher import agent_client
from workcell.agent import v1 as pb


class Agent:
    """With no `server`, each run starts the services itself and leaves nothing behind.

    `tools` and `fields` are as for `Client.stream`; a run's own fields replace those given here.
    """

    def __init__(
        self,
        tools: Iterable[str | Function] = (),
        *,
        server: str | None = None,
        plaintext: bool = False,
        **fields: Any,
    ) -> None:
        self._server = server
        self._plaintext = plaintext
        self._fields = {"tools": tools if isinstance(tools, str) else list(tools), **fields}

    def run(self, goal: str, context: str = "", **fields: Any) -> pb.Result:
        return asyncio.run(self.run_async(goal, context, **fields))

    async def run_async(self, goal: str, context: str = "", **fields: Any) -> pb.Result:
        if context:
            fields["context"] = context
        async with agent_client(self._server, self._plaintext) as client:
            return await client.run(goal, **self._fields | fields)
