"""An MCP server holds the operator's credentials, so it serves only the tenants that it lists."""

import json
import sys

import pytest

from agent_service.settings.mcp_servers import read_servers
from tests.integration.cluster.support import as_tenant
from tests.support.services import ROOT
from tests.support.stack import DONE, another_agent, call, refusal
from workcell.errors import ConfigurationError

LEDGER = {
    "command": sys.executable,
    "args": [str(ROOT / "tests/integration/tools/ledger_server.py")],
}
PAY = "shared__ledger_pay"


def servers_file(folder, **servers):
    (path := folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return path


async def test_only_the_listed_tenants_reach_a_server(stack, tmp_path):
    path = servers_file(tmp_path, shared=LEDGER | {"tenants": ["acme"]}, private=LEDGER)
    async with another_agent(stack, tmp_path, WORKCELL_MCP_SERVERS_PATH=path) as operator:
        acme, stranger = (as_tenant(operator, name) for name in ("acme", "stranger"))
        for caller, entry in ((operator, "operator"), (acme, "acme")):
            (await caller.run([call(PAY, entry=entry), DONE], tools=[PAY])).assert_succeeded()
        for caller, tool in ((stranger, PAY), (stranger, "shared__*"), (acme, "private__*")):
            error = await refusal(caller.run([DONE], tools=[tool]))
            assert error.reason == "UNKNOWN_TOOL"
            assert tool.partition("_")[0] not in error.message.partition("Choose")[2]

        turns = [call("ask"), call(PAY, entry="delisted"), DONE]
        waiting = acme.start(turns, tools=[PAY], client_tools=[{"name": "ask"}])
        needed = await waiting.until("input_needed")
        await operator.agent.stop()
        servers_file(tmp_path, shared=LEDGER)
        await operator.agent.start()
        waiting.reconnect()
        await waiting.answer(needed, output="go on")
        await waiting.finish()

    assert (tmp_path / "ledger.txt").read_text().split() == ["operator", "acme"]


def test_an_entry_lists_names_or_everyone(tmp_path):
    assert read_servers(servers_file(tmp_path, a=LEDGER | {"tenants": ["*"]}))["a"].serves("any")
    for bad in ("acme", ["Acme Inc"], ["ac*"]):
        with pytest.raises(ConfigurationError, match="tenants"):
            read_servers(servers_file(tmp_path, a=LEDGER | {"tenants": bad}))
