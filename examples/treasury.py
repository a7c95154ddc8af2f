"""One typed function becomes a tool: a balance on an Ethereum chain, for a note on a proposal."""

import os
from decimal import Decimal
from typing import Annotated

import httpx
from pydantic import Field

import workcell


def eth_balance(address: Annotated[str, Field(pattern="^0x[0-9a-fA-F]{40}$")]) -> str:
    """Looks up how much ether an address holds now."""
    request = {"jsonrpc": "2.0", "id": 1, "method": "eth_getBalance", "params": [address, "latest"]}
    reply = httpx.post(os.environ["ETH_RPC_URL"], json=request).json()
    if "error" in reply:
        raise RuntimeError(reply["error"]["message"])
    return f"{Decimal(int(reply['result'], 16)) / 10**18:f} ETH"


agent = workcell.Agent(tools=[eth_balance, "math", "governance_note"])
result = agent.run(
    "Can the treasury pay for proposal 42? Add a note to the proposal with your finding.",
    "Proposal 42 asks for 10 ETH. The treasury is 0x00000000000000000000000000000000000000aa.",
)
print(result.output or result.error.message)
