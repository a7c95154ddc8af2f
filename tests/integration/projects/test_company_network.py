"""Behind a company's proxy, with a mirror that has a private address and its own authority."""

import socket
from urllib.parse import quote, urlsplit

import pytest

from tests.support import command
from tests.support.proxy import PASSWORD, TOKEN, company_proxy
from tests.support.registry import AUTHORIZATION, registry_in, server_context
from tests.support.registry import PASSWORD as REGISTRY_PASSWORD
from tests.support.sandboxes import create, private_service, refused
from tests.support.services import BUSYBOX_IMAGE, clean_environment
from tests.support.stack import DONE, bash, running_stack
from tests.support.web import THROUGH_THE_GATE
from tests.support.workspace import new_workspace
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

# With both listed, the gate lets the proxy choose between them, and so gives it the name.
LOOPBACK = {"WORKCELL_EGRESS_PRIVATE_ADDRESSES": "127.0.0.1,::1"}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with registry_in(tmp_path_factory.mktemp("registry")) as registry:
        registry.ports = {urlsplit(url).port for url in (registry.url, registry.plain_url)}
        yield registry


@pytest.mark.parametrize("scheme", ["http", pytest.param("https", marks=pytest.mark.slow)])
async def test_every_kind_of_connection_goes_through_the_proxy(registry, tmp_path, scheme):
    tls = server_context(registry.authority, "127.0.0.1") if scheme == "https" else None
    secure, plain = f"CONNECT {urlsplit(registry.url).netloc}", registry.plain_url
    credentials = [sandbox_pb.Credential(host="localhost", value=AUTHORIZATION)]
    async with (
        company_proxy(registry.ports, tls) as proxy,
        private_service(
            tmp_path,
            **registry.settings | LOOPBACK | proxy.variables | {"no_proxy": "127.0.0.1"},
            WORKCELL_LOG_LEVEL="debug",
        ) as (service, stub),
        new_workspace(stub, env=THROUGH_THE_GATE) as box,
    ):

        async def run(script, **fields):
            proxy.asked.clear()
            output = await box.sh(script, allowed_hosts=["localhost", "127.0.0.1"], **fields)
            return output, proxy.asked

        async def fetch(url):
            proxy.asked.clear()
            reply = await stub.Fetch(sandbox_pb.FetchRequest(url=url, allowed_hosts=["localhost"]))
            return reply.body, proxy.asked

        assert await run(f"curl -sS {registry.url}/open") == ("open", [secure])
        assert await run(f"curl -sS -d data {plain}/open?a") == ("open", [f"POST {plain}/open?a"])
        assert registry.requests[-1].body == b"data"
        assert await run(f"curl -sS {registry.other_url}/open") == ("open", [])
        intercepted = f"curl -sS {registry.url}/large | wc -c; curl -s -d a {registry.url}/open"
        output, asked = await run(intercepted, credentials=credentials, downloads_only=True)
        assert output.startswith("2097152\n") and "only for downloads" in output
        assert asked == [secure]
        assert await fetch(f"{registry.url}/open") == (b"open", [secure])
        assert await fetch(f"{plain}/open") == (b"open", [f"GET {plain}/open"])

        seen = [(await run(f"env; curl -sS {plain}/blocked"))[0], await fetch(f"{plain}/blocked")]
        assert all("Proxy-Authorization" in str(each) for each in seen)
    everything = f"{seen} {service.log()} {[dict(each.headers) for each in registry.requests]}"
    assert not any(text in everything for text in (PASSWORD, TOKEN.decode(), "Traceback"))


@pytest.mark.slow
async def test_a_command_trusts_the_gate_where_it_checks_a_certificate_for_it(registry, tmp_path):
    async with (
        company_proxy(registry.ports) as proxy,
        private_service(tmp_path, **registry.settings | LOOPBACK | proxy.variables) as (_, stub),
        new_workspace(stub, env=THROUGH_THE_GATE) as box,
    ):
        proxy.leads_to[443] = [urlsplit(registry.url).port] * 2
        script = "curl -sS https://localhost/open http://localhost/open"
        assert await box.sh(script, allowed_hosts=["*"]) == "openopen"
    assert proxy.asked == ["CONNECT localhost:443"] * 2


@pytest.mark.slow
async def test_a_clone_goes_through_the_proxy_and_trusts_the_authority(registry, tmp_path):
    url = f"{registry.url}/repo/.git"
    source = pb.Workspace(git=pb.GitSource(url=url, credential=f"ci:{REGISTRY_PASSWORD}"))
    async with (
        company_proxy(registry.ports) as proxy,
        running_stack(tmp_path, registry.settings | proxy.variables) as stack,
    ):
        task = await stack.run([bash("cat README"), DONE], workspace=source)

    assert task.assert_succeeded().result.trace[0].output == "cloned" and proxy.asked


@pytest.mark.slow
@pytest.mark.parametrize(("host", "is_passed"), [("proxy.invalid", True), ("localhost", False)])
async def test_the_default_images_build_gets_the_proxy(tmp_path, build_image, host, is_passed):
    """Nothing connects to it: this base's apt-get only says what it was given."""
    base = build_image(f"""FROM {BUSYBOX_IMAGE}
        RUN echo 'echo "given $http_proxy $no_proxy"; exit 1' >/bin/apt-get
        RUN chmod +x /bin/apt-get""")
    variables = {
        "HTTP_PROXY": f"http://staff:{quote(PASSWORD, safe='')}@{host}:3128",
        "NO_PROXY": "mirror.invalid",
        "WORKCELL_SANDBOX_IMAGE": "",
        "WORKCELL_BASE_IMAGE": base,
    }
    async with private_service(tmp_path, **variables) as (_, stub):
        with refused("FAILED_PRECONDITION", "IMAGE_BUILD_FAILED") as error:
            await create(stub)
    assert (f"@{host}:3128 mirror.invalid" in error.message) == is_passed, error.message
    assert "pr0xy" not in error.message


async def test_a_failed_setup_names_the_setting_that_a_mirror_needs(stack, registry):
    """The stack's gate knows no private authority."""

    async def advice(url, host):
        setup = [f"curl -fsSg --noproxy '' {url}/open"]
        task = await stack.run([DONE], setup=setup, setup_allowed_hosts=[host])
        assert task.result.error.reason == "SETUP_FAILED"
        return task.result.error.message.partition("\n")[0]

    untrusted = await advice(registry.url, "localhost")
    assert "WORKCELL_SANDBOX_CA" in untrusted and "setup_allowed_hosts" not in untrusted
    assert "setup_allowed_hosts" in await advice(registry.url, "127.0.0.1")


@pytest.mark.slow
async def test_a_private_address_is_not_blamed_on_the_list_of_hosts(registry, tmp_path):
    arguments = ("--allow-host", "localhost", f"curl -sS --noproxy '' {registry.url}/open")
    environment = clean_environment(WORKCELL_DATA_DIR=tmp_path)
    ended = await command.run(command.WORKCELL, "exec", *arguments, env=environment)
    assert "WORKCELL_EGRESS_PRIVATE_ADDRESSES" in ended.err and "--allow-host" not in ended.err


async def test_a_server_in_the_sandbox_answers_at_the_address_that_it_prints(stack):
    get = "curl -fsS --retry 20 --retry-connrefused --retry-delay 1 0.0.0.0:8123/page 2>/tmp/log"
    turns = [bash("echo mine >page; python3 -m http.server 8123", background=True), bash(get), DONE]
    task = await stack.run(turns, sandbox={"allowed_hosts": ["registry.invalid"]})
    assert task.result.trace[1].output == "mine"


@pytest.mark.slow
async def test_doctor_tries_the_proxy_and_the_authority_and_names_the_cure(registry, tmp_path):
    async def doctor(variables, *arguments):
        environment = clean_environment(WORKCELL_DATA_DIR=tmp_path, **variables)
        ended = await command.run(command.WORKCELL, "doctor", *arguments, env=environment)
        assert PASSWORD not in ended.out and "wrong-one" not in ended.out
        return {line[6:16].strip(): line for line in ended.out.splitlines()}

    url = ("--url", f"{registry.url}/open")
    async with company_proxy(registry.ports) as proxy:
        lines = await doctor(registry.settings | proxy.variables, *url)
        assert [lines[name][:2] for name in ("proxy", "authority", "network")] == ["ok"] * 3, lines
        assert proxy.asked[-1].endswith(f":{urlsplit(registry.url).port}")

        lines = await doctor(LOOPBACK | proxy.variables, *url)
        assert lines["network"].startswith("FAIL") and "WORKCELL_SANDBOX_CA" in lines["network"]

        lines = await doctor({"https_proxy": f"http://staff:wrong-one@{proxy.address}"})
        assert "does not accept the user and password in https_proxy" in lines["proxy"]

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        lines = await doctor({"https_proxy": f"127.0.0.1:{closed.getsockname()[1]}"})
    assert lines["proxy"].startswith("FAIL") and "does not answer" in lines["proxy"]
