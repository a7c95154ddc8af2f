"""`--http`: where it listens, and why it won't."""

import socket
import ssl
import sys
from argparse import Namespace

import httpx
import pytest
import trustme

from agent_service.frontends.options import open_frontends
from tests.integration.frontends.support import HEADERS, ORIGIN
from tests.support import command
from tests.support.services import TOKEN, clean_environment
from tests.support.stack import agent_process
from workcell.errors import ConfigurationError

WITHOUT = """
import sys
from workcell_cli.main import main
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
sys.exit(main())
"""


def without(modules, *arguments):
    """The command, where these modules are not installed. Starting without the SDKs is quick."""
    return (sys.executable, "-c", WITHOUT, modules, *arguments)


@pytest.mark.parametrize(
    ("address", "variables", "hint"),
    [
        ("127.0.0.1:{taken}", {}, "in use"),
        ("0.0.0.0:0", {}, "needs TLS"),
        ("0", {"WORKCELL_HTTP_ORIGINS": "example.com"}, "WORKCELL_HTTP_ORIGINS"),
        ("0", dict.fromkeys(("WORKCELL_TLS_CERT", "WORKCELL_TLS_KEY"), __file__), "no password"),
    ],
)
async def test_what_stops_a_start_is_named(monkeypatch, address, variables, hint):
    monkeypatch.setattr("os.environ", clean_environment(**variables))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = Namespace(http=address.format(taken=taken.getsockname()[1]), plaintext=False)
        with pytest.raises(ConfigurationError, match=hint):
            async with open_frontends(None, None, options):
                pass


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    with pytest.raises(ConfigurationError, match="`http` extra"):
        async with open_frontends(None, None, Namespace(http="0")):
            pass


async def test_the_mcp_command_names_its_extra():
    ended = await command.run(*without("mcp", "mcp"), env=clean_environment())

    assert ended.code == 2 and "`mcp` extra" in ended.err


async def test_a_protocol_without_its_extra_is_absent_and_the_rest_has_tls(stack, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    files = dict.fromkeys(("WORKCELL_TLS_CERT", "WORKCELL_TLS_KEY"), str(tmp_path / "pem"))
    agent = await command.start(
        *without("mcp a2a", "agent", "--listen", "127.0.0.1:0", "--http", "0"),
        *("--sandbox", f"unix:{tmp_path}/none"),
        env=agent_process(stack.model, stack.sandbox, tmp_path).environment | files,
    )
    try:
        await command.read_until(agent.stdout, "http on ")
        url = (await command.read_until(agent.stdout, "\n")).strip()
        async with httpx.AsyncClient(headers=HEADERS, verify=trust, trust_env=False) as http:
            listed, absent = await http.get(f"{url}/tasks"), await http.post(f"{url}/mcp")
            from_a_page = await http.get(f"{url}/tasks", headers={"origin": ORIGIN})
            stranded = await http.post(f"{url}/run-command", json={"command": "true"})
    finally:
        agent.terminate()
        ended = await command.finish(agent)

    assert url.startswith("https://127.0.0.1:")
    assert (listed.json()["tasks"], absent.status_code, ended.code) == ([], 404, 0)
    assert from_a_page.status_code == 403  # no origin is listed by default
    assert (stranded.status_code, stranded.json()["error"]["reason"]) == (
        503,
        "SANDBOX_UNAVAILABLE",
    )
    assert ended.err.count("door_absent") == 2 and TOKEN not in ended.err
