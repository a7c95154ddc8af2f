"""One release, with TLS everywhere. PostgreSQL, Temporal and the model are outside the cluster."""

import shutil

import pytest
import trustme

from tests.integration.frontends.nginx import nginx_with
from tests.kubernetes.chart.support import NODE_ADDRESS, new_release, secret
from tests.support.ports import free_port
from tests.support.servers import PostgresServer
from tests.support.services import TOKEN
from workcell import Client
from workcell.testing import ScriptedModel

ACCESS = """
host all all 127.0.0.1/32 trust
hostssl all all all cert
"""
TEMPORAL_PROXY = """
server {{
  listen {address} ssl http2;
  ssl_certificate {folder}/server.pem;
  ssl_certificate_key {folder}/server.pem;
  ssl_client_certificate {folder}/ca.pem;
  ssl_verify_client on;
  location / {{ grpc_pass {temporal}; grpc_read_timeout 2m; }}
}}
"""


class OpenToPods(PostgresServer):
    def command(self):
        return [*super().command(), "-h", f"127.0.0.1,{NODE_ADDRESS}"]


def server_authority(folder):
    """Writes its own certificate, and a server's."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    server = authority.issue_cert(NODE_ADDRESS).private_key_and_cert_chain_pem
    server.write_to_path(folder / "server.pem")
    (folder / "server.pem").chmod(0o600)
    return authority


def tls_secret(name, authority, host="client.test"):
    leaf = authority.issue_cert(host, common_name="workcell")
    pems = {
        "ca.crt": authority.cert_pem,
        "tls.crt": leaf.cert_chain_pems[0],
        "tls.key": leaf.private_key_pem,
    }
    return secret(name, {key: pem.bytes() for key, pem in pems.items()})


@pytest.fixture(scope="module")
async def tls_postgres():
    """Gives its URL, and its authority."""
    async with OpenToPods() as postgres:
        await postgres.crash()
        authority = server_authority(data := postgres.folder / "data")
        shutil.chown(data / "server.pem", postgres.user)
        (data / "postgresql.auto.conf").write_text(
            "ssl = on\nssl_ca_file = 'ca.pem'\n"
            "ssl_cert_file = 'server.pem'\nssl_key_file = 'server.pem'\n"
        )
        (data / "pg_hba.conf").write_text(ACCESS)
        await postgres.start()
        yield postgres.new_database().replace("127.0.0.1", NODE_ADDRESS), authority


@pytest.fixture(scope="module")
async def tls_temporal(temporal, tmp_path_factory):
    """Gives its address, and its authority."""
    authority = server_authority(folder := tmp_path_factory.mktemp("nginx"))
    address = f"{NODE_ADDRESS}:{free_port()}"
    proxy = TEMPORAL_PROXY.format(address=address, folder=folder, temporal=temporal.address)
    async with nginx_with(folder, proxy):
        yield address, authority


@pytest.fixture(scope="module")
async def model():
    async with ScriptedModel(listen=f"{NODE_ADDRESS}:0") as running:
        yield running


@pytest.fixture(scope="module")
async def release(tls_postgres, tls_temporal, model, tmp_path_factory):
    folder, own = tmp_path_factory.mktemp("release"), trustme.CA()
    settings = {
        "WORKCELL_MODEL_BASE_URL": model.base_url,
        "WORKCELL_MODEL_DIALECT": "openrouter",
        "WORKCELL_RESERVED_TASKS": 0,
        "WORKCELL_KEEP_SANDBOX_SECONDS": 0,
    }
    values = {
        "tls": {"secretName": "tls"},
        "postgres": {"caSecretName": "postgres", "clientSecretName": "postgres"},
        "temporal": {"caSecretName": "temporal", "clientSecretName": "temporal"},
        "agent": {"taskSlots": 3, "settings": settings},
        "sandboxes": {"network": "cut"},
        "autoscaling": {
            "enabled": True,
            "minReplicas": 1,
            "maxReplicas": 3,
            "targetSlotUse": 100,
            "behavior": {"scaleDown": {"stabilizationWindowSeconds": 5}},
        },
    }
    values["temporal"]["address"] = tls_temporal[0]
    async with new_release(folder, tls_postgres[0]) as release:
        await release.create(
            tls_secret("tls", own, release.host),
            tls_secret("postgres", tls_postgres[1]),
            tls_secret("temporal", tls_temporal[1]),
        )
        await release.upgrade(values)
        await release.wait_for("agent", 1)
        await release.wait_for("sandbox-service", 2)
        release.ip = (await release.get("service/workcell"))["spec"]["clusterIP"]
        release.ca_path = folder / "ca.pem"
        own.cert_pem.write_to_path(release.ca_path)
        yield release


@pytest.fixture
async def client(release, monkeypatch):
    monkeypatch.setenv("WORKCELL_TLS_CA", str(release.ca_path))
    monkeypatch.setenv("WORKCELL_TLS_SERVER_NAME", release.host)
    async with Client(f"{release.ip}:50051", token=TOKEN, reconnect_seconds=180) as connected:
        yield connected
