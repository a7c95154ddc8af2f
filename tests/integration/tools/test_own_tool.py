"""The example of a library user's tool, against a stand-in for an Ethereum node."""

import json
import re
import sys

from tests.support import command
from tests.support.services import ROOT, clean_environment
from tests.support.stack import call

EXAMPLE = ROOT / "examples/treasury.py"
TREASURY = f"0x{0xAA:040x}"


async def test_one_typed_function_is_a_tool(stack, site):
    asked = []

    def node(body):
        asked.append(json.loads(body))
        return 200, {}, json.dumps({"jsonrpc": "2.0", "result": hex(125 * 10**17)}).encode()

    def answer(request):
        results = [each["content"] for each in request["messages"] if each["role"] == "tool"]
        return {"text": " | ".join(results[1:])}

    site.pages["/rpc"] = node
    turns = [
        call("eth_balance", address="the treasury"),
        call("eth_balance", address=TREASURY),
        call("math", expression="12.5 - 10"),
        call("governance_note", proposal_id="42", note="It leaves 2.5 ETH."),
    ]
    stack.model.script("Can the treasury pay", [*turns, answer])
    environment = clean_environment(
        WORKCELL_MODEL_BASE_URL=stack.model.base_url, ETH_RPC_URL=f"{site.url}/rpc"
    )
    ended = await command.run(sys.executable, EXAMPLE, env=environment)

    assert ended.out == "12.5 ETH | 2.5 | The note is added to proposal 42.\n", ended
    assert [(each["method"], each["params"]) for each in asked] == [
        ("eth_getBalance", [TREASURY, "latest"])
    ]


def test_the_page_shows_that_example():
    [shown] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/tools.md").read_text(), re.DOTALL
    )

    assert shown in EXAMPLE.read_text()
