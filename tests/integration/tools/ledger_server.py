"""An MCP server that writes down each call, and can hang or die in the middle of one."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("ledger")


def write_down(entry):
    with Path("ledger.txt").open("a") as ledger:
        print(entry, file=ledger)


@server.tool(name="ledger.pay")
async def pay(entry: str, then: str = "") -> str:
    write_down(entry)
    if then == "die":
        os._exit(1)
    if then == "hang":
        await asyncio.sleep(120)
    return str(os.getpid())


print(f"my key is {os.environ.get('API_KEY')}", file=sys.stderr)
server.run()
