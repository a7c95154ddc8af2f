"""`--http`: where it listens, and why it won't."""

import socket
import ssl
import sys

import httpx
import pytest
import trustme

from tests.doors.support import HEADERS
from tests.support import command
from tests.support.services import TOKEN, clean_environment
from tests.support.stack import agent_process

WITHOUT = """
import sys
from workcell_cli.main import main
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
sys.exit(main())
"""


def without(modules, *arguments):
    """The command, where these modules are not installed. Starting without the SDKs is quick."""
    return (sys.executable, "-c", WITHOUT, modules, *arguments)


@pytest.fixture
def environment(stack, tmp_path):
    return agent_process(stack.model, stack.sandbox, tmp_path).environment


@pytest.mark.parametrize(
    ("missing", "address", "variables", "hint"),
    [
        ("mcp a2a", "127.0.0.1:{taken}", {}, "in use"),
        ("a2a", "0.0.0.0:0", {}, "needs TLS"),
        ("mcp a2a", "0", {"WORKCELL_HTTP_ORIGINS": "example.com"}, "WORKCELL_HTTP_ORIGINS"),
        ("fastapi", "0", {}, "`http` extra"),
    ],
)
async def test_what_stops_a_start_is_one_line(environment, missing, address, variables, hint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = address.format(taken=taken.getsockname()[1])
        ended = await command.run(
            *without(missing, "agent", "--listen", "127.0.0.1:0", "--http", address),
            env=environment | variables | {"WORKCELL_LOG_LEVEL": "warning"},
        )

    (line,) = ended.err.splitlines()
    assert (ended.code, ended.out) == (2, "") and line.startswith("error: ") and hint in line


async def test_the_mcp_command_names_its_extra():
    ended = await command.run(*without("mcp", "mcp"), env=clean_environment())

    assert ended.code == 2 and "`mcp` extra" in ended.err


async def test_a_door_without_its_extra_is_absent_and_the_rest_has_tls(environment, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    files = dict.fromkeys(("WORKCELL_TLS_CERT", "WORKCELL_TLS_KEY"), str(tmp_path / "pem"))
    agent = await command.start(
        *without("mcp a2a", "agent", "--listen", "127.0.0.1:0", "--http", "0"),
        env=environment | files,
    )
    try:
        await command.read_until(agent.stdout, "http on ")
        url = (await command.read_until(agent.stdout, "\n")).strip()
        async with httpx.AsyncClient(headers=HEADERS, verify=trust, trust_env=False) as http:
            listed, absent = await http.get(f"{url}/tasks"), await http.post(f"{url}/mcp")
    finally:
        agent.terminate()
        ended = await command.finish(agent)

    assert url.startswith("https://127.0.0.1:")
    assert (listed.json()["tasks"], absent.status_code, ended.code) == ([], 404, 0)
    assert ended.err.count("door_absent") == 2 and TOKEN not in ended.err
