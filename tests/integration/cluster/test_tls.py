"""TLS to PostgreSQL, and to Temporal through nginx, as its development server has none."""

import os
import shutil
from urllib.parse import urlencode

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.integration.frontends.nginx import nginx_with
from tests.support import command
from tests.support.ports import free_port
from tests.support.servers import PostgresServer, program, sql
from tests.support.services import TOKEN, ServiceProcess, clean_environment
from tests.support.stack import DONE, Stack, agent_process, another_agent, bash, remove_from_engine
from workcell._common.channels import open_channel
from workcell.settings import Settings
from workcell.testing import ScriptedModel

pytestmark = pytest.mark.slow
# Names that resolve to loopback, but that Workcell takes for other machines'.
HOST, UNCERTIFIED_HOST = "LocalHost", "127.1"
KEY_PASSWORD = "the key's password"
ACCESS = """
host postgres all all trust
hostssl all all all cert
"""
TEMPORAL_PROXY = """
server {{
  listen 127.0.0.1:{port} ssl http2;
  ssl_certificate {pems}/{name}.pem;
  ssl_certificate_key {pems}/{name}.pem;
  ssl_client_certificate {pems}/ca.pem;
  ssl_verify_client on;
  location / {{ grpc_pass {address}; grpc_read_timeout 2m; }}
}}
"""


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Two authorities. Each other file has a key and its certificate."""
    folder = tmp_path_factory.mktemp("pems")
    own, other = trustme.CA(), trustme.CA()
    leaves = {
        "server": own.issue_cert("localhost"),
        "misnamed": own.issue_cert("elsewhere.test"),
        "client": own.issue_cert("localhost", common_name="workcell"),
        "stranger": other.issue_cert("localhost", common_name="workcell"),
    }
    files = {name: leaf.private_key_and_cert_chain_pem.bytes() for name, leaf in leaves.items()}
    files |= {"ca": own.cert_pem.bytes(), "other-ca": other.cert_pem.bytes()}
    files["encrypted-key"] = serialization.load_pem_private_key(
        leaves["client"].private_key_pem.bytes(), None
    ).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(KEY_PASSWORD.encode()),
    )
    for name, content in files.items():
        (path := folder / f"{name}.pem").write_bytes(content)
        path.chmod(0o600)
    return folder


class Servers:
    """Both ask every client for a certificate."""

    def __init__(self, pems, postgres, ports):
        self.pems, self.postgres, self.ports = pems, postgres, ports

    def pem(self, name):
        return self.pems / f"{name}.pem"

    def database_url(self, host=HOST, client="client", **more):
        own = {"sslcert": self.pem(client), "sslkey": self.pem(client)} if client else {}
        query = urlencode(own | more).replace("+", "%20")
        return f"{self.postgres.new_database().replace('127.0.0.1', host)}?{query}"

    def variables(self, **changes):
        """Nothing here asks for TLS, or for verification."""
        given = {
            "DATABASE_URL": self.database_url(),
            "TEMPORAL_ADDRESS": f"{HOST}:{self.ports['server']}",
            "TOKEN": TOKEN,
            "SECRET_KEY": "secret-key-for-tests",
            "TLS_CA": self.pem("ca"),
            "TLS_CERT": self.pem("client"),
            "TLS_KEY": self.pem("client"),
        }
        return {f"WORKCELL_{name}": value for name, value in (given | changes).items()}


@pytest.fixture(scope="module")
async def servers(pems, temporal, tmp_path_factory):
    ports = {name: free_port() for name in ("server", "misnamed")}
    proxies = "".join(
        TEMPORAL_PROXY.format(port=port, pems=pems, name=name, address=temporal.address)
        for name, port in ports.items()
    )
    async with PostgresServer() as postgres, nginx_with(tmp_path_factory.mktemp("nginx"), proxies):
        await postgres.crash()
        data = postgres.folder / "data"
        for name, source in {"server.crt": "server", "server.key": "server", "ca": "ca"}.items():
            shutil.copy(pems / f"{source}.pem", data / name)
            if postgres.user:
                shutil.chown(data / name, postgres.user)
        (data / "postgresql.auto.conf").write_text("ssl = on\nssl_ca_file = 'ca'\n")
        (data / "pg_hba.conf").write_text(ACCESS)
        yield Servers(pems, await postgres.start(), ports)


async def workcell(folder, variables, *arguments):
    path = f"{program('pg_dump').parent}:{os.environ['PATH']}"
    environment = clean_environment(WORKCELL_DATA_DIR=folder, HOME=folder, PATH=path, **variables)
    return await command.run(command.WORKCELL, *arguments, env=environment)


async def refusal(folder, variables):
    addresses = ("--listen", "127.0.0.1:0", "--sandbox", f"{HOST}:{free_port()}")
    ended = await workcell(folder, variables, "agent", *addresses)
    assert ended.code == 2 and ended.err.count("\n") == 1, ended
    return ended.err


async def test_a_task_runs_and_is_backed_up_and_restored_with_every_link_verified(
    servers, tmp_path
):
    variables = servers.variables()
    trusting = Settings(tls_ca=servers.pem("ca"), tls_server_name="localhost")
    tls = {name: value for name, value in variables.items() if "_TLS_" in name}
    sidecar = ServiceProcess("sandbox_service", tmp_path, WORKCELL_POOL_SIZE=0, **tls)
    async with ScriptedModel() as model, sidecar:
        sidecar.address = sidecar.address.replace("127.0.0.1", HOST)
        async with agent_process(model, sidecar, tmp_path, **variables) as agent:
            agent.channel = lambda: open_channel(agent.address, trusting)
            stack = Stack(model, sidecar, agent)
            try:
                task = await stack.run([bash("touch made"), DONE], checks=["test -e made"])
            finally:
                await stack.close()
                await remove_from_engine(tmp_path)
    assert task.result.verified and "notifications_interrupted" not in agent.log()

    locked = {"sslkey": servers.pem("encrypted-key"), "sslpassword": KEY_PASSWORD}
    after = servers.variables(DATABASE_URL=(url := servers.database_url(**locked)))
    saved = await workcell(tmp_path, variables, "backup", tmp_path / "backup")
    restored = await workcell(tmp_path / "new", after, "restore", tmp_path / "backup")
    assert (saved.code, restored.code) == (0, 0), (saved.err, restored.err)
    assert sql(url, "SELECT id FROM tasks") == [(task.id,)]


@pytest.mark.parametrize(
    ("url", "authority", "said"),
    [
        ({}, "other-ca", ("certificate verify failed", "WORKCELL_TLS_CA")),
        ({}, None, ("certificate verify failed", "WORKCELL_TLS_CA")),
        ({"host": UNCERTIFIED_HOST}, "ca", ("does not match host name", "as its certificate does")),
        ({"client": None}, "ca", ("requires a valid client certificate", "sslcert")),
        ({"client": "stranger"}, "ca", ("sslcert",)),
    ],
    ids=["authority", "system", "name", "no certificate", "a stranger's certificate"],
)
async def test_postgresql_is_refused_with_the_cause(servers, tmp_path, url, authority, said):
    variables = servers.variables(
        DATABASE_URL=servers.database_url(**url), TLS_CA=servers.pem(authority) if authority else ""
    )
    backup = await workcell(tmp_path, variables, "backup", tmp_path / "backup")

    assert backup.code == 2 and not (tmp_path / "backup").exists()
    for error in (await refusal(tmp_path, variables), backup.err):
        assert all(words in error for words in said), error
        assert "Can't open the database" in error and "password-for-tests" not in error


@pytest.mark.parametrize(
    ("server", "files", "said"),
    [
        ("server", {"TLS_CA": "other-ca"}, "authority"),
        ("server", {"TLS_CA": None}, "authority"),
        ("misnamed", {}, "does not name"),
        ("server", {"TLS_CERT": None, "TLS_KEY": None}, "WORKCELL_TEMPORAL_TLS_CERT"),
        ("server", {"TLS_CERT": "stranger", "TLS_KEY": "stranger"}, "WORKCELL_TEMPORAL_TLS_CERT"),
        ("server", {"TEMPORAL_TLS_CERT": "client"}, "Set both WORKCELL_TEMPORAL_TLS_CERT and"),
        ("server", {"TEMPORAL_TLS_CA": "missing"}, "missing.pem"),
    ],
)
async def test_temporal_is_refused_with_the_cause(servers, tmp_path, server, files, said):
    variables = servers.variables(
        DATABASE_URL=servers.database_url(sslrootcert=servers.pem("ca")),
        TEMPORAL_ADDRESS=f"{HOST}:{servers.ports[server]}",
        **{name: servers.pem(file) if file else "" for name, file in files.items()},
    )

    assert said in await refusal(tmp_path, variables)


async def test_a_temporal_without_tls_is_not_used_unless_that_is_asked_for(
    servers, temporal, tmp_path
):
    error = await refusal(tmp_path, servers.variables(TEMPORAL_ADDRESS=f"{HOST}:{temporal.port}"))

    assert "with TLS" in error and "WORKCELL_TEMPORAL_TLS=false" in error


async def test_temporal_can_have_files_of_its_own_while_the_replica_serves_plain_text(
    servers, stack, tmp_path
):
    variables = servers.variables(
        DATABASE_URL=servers.database_url(sslmode="verify-full", sslrootcert=servers.pem("ca")),
        TEMPORAL_ADDRESS=f"localhost:{servers.ports['server']}",
        TEMPORAL_TLS_CA=servers.pem("ca"),
        TEMPORAL_TLS_CERT=servers.pem("client"),
        TEMPORAL_TLS_KEY=servers.pem("client"),
        **dict.fromkeys(("TLS_CA", "TLS_CERT", "TLS_KEY"), ""),
    )
    async with another_agent(stack, tmp_path, "--plaintext", **variables) as replica:
        (await replica.run([DONE])).assert_succeeded()
