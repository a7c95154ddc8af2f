"""The tools of the operator's MCP servers, which tasks know as SERVER__TOOL."""

import asyncio
import base64
import json
import re
import zlib
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING

from agent_service.journal.metadata import Json
from agent_service.model.image_headers import image_type
from agent_service.model.images import MAX_IMAGE_BYTES
from agent_service.model.protocol import Image
from agent_service.settings.mcp_servers import ServerConfig
from agent_service.tools.context import ToolContext
from agent_service.tools.server import SEPARATOR
from agent_service.tools.tool import Effect, Output, Tool, ToolError, unchecked
from workcell._server.logs import log

if TYPE_CHECKING:
    from mcp import Client, types

    from agent_service.tools.mcp.connection import McpConnection

MAX_NAME_CHARS = 64
MAX_LIST_PAGES = 20
MAX_IMAGES = 8
MAX_CAUSE_CHARS = 300
# How long RunTask waits for a server's list of tools.
DISCOVERY_SECONDS = 20

_UNLISTED = "Its MCP server did not answer when this task began, so its input is not known."


class McpServer:
    """Connects when a task first needs it, and again whenever the connection is found dead."""

    def __init__(self, name: str, config: ServerConfig, seconds: float) -> None:
        from agent_service.tools.mcp.connection import McpConnection

        self.name = name
        self.serves = config.serves
        self.listed: dict[str, types.Tool] | None = None
        """By the names that tasks use. None until the server has answered."""
        self._config, self._seconds = config, seconds
        self._connect = partial(McpConnection, name, config, seconds)
        self._connection: McpConnection | None = None
        self._open: set[McpConnection] = set()
        self._calls_under_way = 0

    async def discover(self) -> None:
        """A server that is down keeps its last list, and fails only when it is called."""
        with suppress(ToolError, TimeoutError):
            async with asyncio.timeout(DISCOVERY_SECONDS):
                await self._live_client()

    def tool(self, name: str) -> Tool:
        async def run(context: ToolContext, arguments: Json) -> Output:
            return _output(await self._call(name, arguments))

        listed = (self.listed or {}).get(name)
        schema = {"type": "object", "properties": {}} | (listed.input_schema if listed else {})
        description = (listed.description or listed.name) if listed else _UNLISTED
        # The operator's word counts, and not the server's own readOnlyHint.
        reads = any(fnmatchcase(name, self._named(each)) for each in self._config.read_only_tools)
        effect = Effect.READS if reads else Effect.OUTSIDE
        return Tool(name, description, schema, effect, unchecked, run)

    async def aclose(self) -> None:
        for connection in self._open:
            connection.close()
        await asyncio.gather(*(each.holder for each in self._open), return_exceptions=True)

    async def _call(self, name: str, arguments: Json) -> "types.CallToolResult":
        client = await self._live_client()
        if not (listed := (self.listed or {}).get(name)):
            raise ToolError(f"The MCP server {self.name} does not have this tool.")
        self._calls_under_way += 1
        try:
            async with asyncio.timeout(self._seconds):
                return await client.call_tool(listed.name, arguments)
        except Exception as error:
            raise ToolError(
                f"The MCP server {self.name} failed in this call: {self._cause(error)}. The call "
                "was not repeated, and whether it took effect is unknown."
            ) from None
        finally:
            self._calls_under_way -= 1

    async def _live_client(self) -> "Client":
        """Listing the tools first finds a dead connection while it is still safe to try again."""
        for may_be_stale in (bool(self._connection), False):
            connection = self._connection = self._connection or self._new_connection()
            try:
                client = await connection.client()
                async with asyncio.timeout(self._seconds):
                    self.listed = await self._list(client)
                return client
            except Exception as error:
                cause = self._cause(error)
                if isinstance(error, TimeoutError) and self._calls_under_way:
                    break  # it is busy, and closing it would cut those calls short
                connection.close()
                if self._connection is connection:
                    self._connection = None
                if not may_be_stale:
                    break
        log.warning("mcp_server_unavailable", server=self.name, cause=cause)
        raise ToolError(f"The MCP server {self.name} is not available: {cause}. Nothing was done.")

    def _new_connection(self) -> "McpConnection":
        self._open.add(connection := self._connect())
        connection.holder.add_done_callback(lambda _: self._open.discard(connection))
        return connection

    async def _list(self, client: "Client") -> dict[str, "types.Tool"]:
        tools: dict[str, types.Tool] = {}
        cursor = None
        for _ in range(MAX_LIST_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools |= {self._named(tool.name): tool for tool in page.tools}
            if not (cursor := page.next_cursor):
                break
        return tools

    def _named(self, tool: str) -> str:
        name = self.name + SEPARATOR + re.sub(r"[^A-Za-z0-9_*-]", "_", tool)
        if len(name) <= MAX_NAME_CHARS:
            return name
        return f"{name[: MAX_NAME_CHARS - 9]}_{zlib.crc32(name.encode()):08x}"

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"no answer within {self._seconds:g} s"
        # The URL may hold a key.
        cause = re.sub(r"https?://\S+", "its URL", str(error) or type(error).__name__)
        return cause[:MAX_CAUSE_CHARS].rstrip(".")


def _output(result: "types.CallToolResult") -> Output:
    texts: list[str] = []
    images: list[Image] = []
    for part in result.content:
        if part.type == "text":
            texts.append(part.text)
        elif part.type == "resource_link":
            texts.append(f"[{part.name}: {part.uri}]")
        elif part.type == "resource" and (text := getattr(part.resource, "text", "")):
            texts.append(text)
        elif part.type == "image" and len(images) < MAX_IMAGES and (image := _image(part.data)):
            images.append(image)
            texts.append(f"[image {len(images)}]")
        else:
            texts.append(f"[{part.type} left out: it can't be shown]")
    if not texts and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    if result.is_error:
        raise ToolError("\n".join(texts))
    return Output("\n".join(texts), tuple(images))


def _image(encoded: str) -> Image | None:
    with suppress(ValueError):
        data = base64.b64decode(encoded)
        if len(data) <= MAX_IMAGE_BYTES and (kind := image_type(data)):
            return Image(kind, data)
    return None
