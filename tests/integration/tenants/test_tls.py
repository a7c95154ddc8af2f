"""TLS for callers, and mutual TLS between the services."""

import os
import ssl

import httpx
import pytest
import trustme

from agent_service.dispatch.cluster.sidecars import SidecarPlacement
from agent_service.settings import AgentSettings
from tests.integration.frontends.support import examples, typed
from tests.support import command
from tests.support.services import TOKEN, clean_environment
from tests.support.stack import DONE, MODEL_KEY, bash, containers_of, docker
from workcell import Client, SandboxClient
from workcell._client.launcher import private_services
from workcell._common.channels import open_channel
from workcell._server.gateway import Gateway
from workcell._server.serving import serving
from workcell.errors import ConfigurationError, UnavailableError
from workcell.sandbox.v1 import sandbox_pb2
from workcell.settings import Settings
from workcell_cli.commands.health import health_problem

NAME = "workcell.example.com"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Variables for the services, and for a stranger whose certificate has another signer."""
    folder = tmp_path_factory.mktemp("pems")

    def variables(owner):
        authority = trustme.CA()
        leaf = authority.issue_cert(NAME)
        blobs = {"CA": authority.cert_pem, "CERT": leaf.cert_chain_pems[0]}
        found = {}
        for name, blob in (blobs | {"KEY": leaf.private_key_pem}).items():
            found[f"WORKCELL_TLS_{name}"] = path = str(folder / f"{owner}-{name}.pem")
            blob.write_to_path(path)
        return found

    return variables("services"), variables("stranger")


@pytest.fixture
def become(monkeypatch, tmp_path):
    """Gives this process's clients these settings and no others."""

    def change(variables):
        for name in [name for name in os.environ if name.startswith(("WORKCELL_", "OTEL_"))]:
            monkeypatch.delenv(name)
        own = {"WORKCELL_TOKEN": TOKEN, "WORKCELL_DATA_DIR": tmp_path, "WORKCELL_POOL_SIZE": 0}
        for name, value in clean_environment(**own | variables).items():
            monkeypatch.setenv(name, value)

    return change


async def test_callers_need_a_token_and_the_sandbox_service_a_certificate_too(
    stack, pems, become, tmp_path
):
    own, strangers = pems
    named = {"WORKCELL_TLS_SERVER_NAME": NAME}
    trusting = named | {"WORKCELL_TLS_CA": own["WORKCELL_TLS_CA"]}
    model = {"WORKCELL_MODEL_BASE_URL": stack.model.base_url, "OPENROUTER_API_KEY": MODEL_KEY}
    become(model | {"WORKCELL_LOG_LEVEL": "error"})
    for name, file in {"CA": "ca.pem", "CERT": "service.pem", "KEY": "service.key"}.items():
        (tmp_path / file).symlink_to(own[f"WORKCELL_TLS_{name}"])
    script = "".join(e for e in examples("operate/tenants.md", "sh") if e.startswith("export"))
    script = script.replace("0.0.0.0:50051", "127.0.0.1:0 --http 127.0.0.1:0")
    serve = await command.start(*typed(script), cwd=tmp_path)
    try:
        agent, url = [(await command.read_until(serve.stdout, "\n")).split()[-1] for _ in "12"]
        sandbox = (await command.read_until(serve.stderr, ".\n")).split()[-1].rstrip(".")
        become(own | named)
        assert await health_problem(sandbox, plaintext=False) == ""

        become(trusting)
        async with Client(agent) as client:
            result = await client.run(stack.script([bash("echo $((6 * 7))"), DONE]))
        assert "42" in result.trace[0].output
        assert (await command.run(command.WORKCELL, "health", "--server", agent)).code == 0
        trust = ssl.create_default_context(cafile=own["WORKCELL_TLS_CA"])
        async with httpx.AsyncClient(verify=trust, trust_env=False) as http:
            assert (await http.get(f"{url}/healthz", extensions={"sni_hostname": NAME})).is_success

        for address, variables in [
            (agent, {}),  # no TLS
            (agent, named | {"WORKCELL_TLS_CA": strangers["WORKCELL_TLS_CA"]}),
            (agent, trusting | {"WORKCELL_TLS_SERVER_NAME": "other.example.com"}),
            (sandbox, trusting),  # no certificate
            (sandbox, strangers | trusting),
        ]:
            become(variables)
            assert await health_problem(address, plaintext=False), variables
        async with SandboxClient(sandbox, reconnect_seconds=0) as client:
            with pytest.raises(UnavailableError):
                await client.run("true")
    finally:
        serve.terminate()
        await command.finish(serve)
        if left := await containers_of(tmp_path):
            await docker("rm", "--force", "--volumes", *left)


async def test_serve_does_not_start_services_that_cannot_reach_each_other(pems, become):
    become(pems[0])
    ended = await command.run(command.WORKCELL, "serve", "--listen", "127.0.0.1:0")

    assert ended.code == 2 and "WORKCELL_TLS_SERVER_NAME" in ended.err, ended


async def test_a_private_instance_ignores_a_servers_tls(pems, become):
    become(pems[0] | {"WORKCELL_SANDBOX_TLS_CLIENT_CA": pems[0]["WORKCELL_TLS_CA"]})
    async with private_services(agent=False) as services, services.sandbox_client() as client:
        assert (await client.run("echo hello")).stdout == b"hello\n"


async def test_settings_that_would_quietly_mean_less_are_refused(pems, tmp_path):
    (ca, cert, key), (_, _, other_key) = (variables.values() for variables in pems)
    service = sandbox_pb2.DESCRIPTOR.services_by_name["SandboxService"]

    class NoApi:
        def __getattr__(self, _):
            return None

    gateway = Gateway(service, [NoApi()], TOKEN, Settings(data_dir=tmp_path))
    for fields, cause in [
        ({"tls_cert": cert}, "Set both"),
        ({"tls_client_ca": ca}, "only over TLS"),
        ({"tls_cert": cert, "tls_key": other_key}, "certificate's own"),
        ({"tls_cert": cert, "tls_key": key, "tls_client_ca": key}, "services-KEY.pem"),
    ]:
        with pytest.raises(ConfigurationError, match=cause):
            async with serving(gateway, "127.0.0.1:0", Settings(**fields)):
                pass
    with pytest.raises(ConfigurationError, match="No such file"):
        open_channel("127.0.0.1:1", Settings(tls_ca=tmp_path / "missing.pem"))


async def test_a_replica_reads_no_file_to_reach_another_sidecar(tmp_path):
    trustme.CA().cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    settings = AgentSettings(tls_ca=ca, token=TOKEN, data_dir=tmp_path)
    sidecars = SidecarPlacement("127.0.0.1:1", settings, None, plaintext=False)
    ca.unlink()

    assert sidecars.link("127.0.0.1:2")
    await sidecars.close()
