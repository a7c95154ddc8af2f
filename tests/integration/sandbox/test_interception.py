"""Where the gate reads requests: `downloads_only` and credentials, with real clients."""

import asyncio
import json
from contextlib import closing
from datetime import timedelta

import pytest
import trustme

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.support import sandboxes
from tests.support.registry import (
    AUTHORIZATION,
    PASSWORD,
    TOKEN,
    RegistryHandler,
    registry_in,
    server_context,
)
from tests.support.sandboxes import Stub, containers_of, create, private_service
from tests.support.services import ServiceProcess
from tests.support.web import PIP, THROUGH_THE_GATE, serving
from tests.support.workspace import Workspace, host_git, new_workspace, refused
from workcell.sandbox import v1 as pb

CREDENTIALS = [pb.Credential(host="localhost", value=AUTHORIZATION)]
DOWNLOADS = {"allowed_hosts": ["localhost"], "downloads_only": True}
SET_UP = DOWNLOADS | {"credentials": CREDENTIALS}
STATUS = "curl -sS -o /dev/null -w '%{http_code} '"


def holds_secret(text):
    return PASSWORD in text or TOKEN in text


@pytest.fixture(scope="module")
def shared_registry(tmp_path_factory):
    with registry_in(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def registry(shared_registry):
    shared_registry.requests.clear()
    return shared_registry


@pytest.fixture(scope="module")
async def gated(shared_registry, tmp_path_factory):
    """Only the service trusts the registry, so a command that succeeds has trusted the gate."""
    async with private_service(
        tmp_path_factory.mktemp("interception"),
        WORKCELL_EGRESS_PRIVATE_ADDRESSES="127.0.0.1",
        WORKCELL_LOG_LEVEL="debug",
        SSL_CERT_FILE=shared_registry.folder / "ca.pem",
    ) as (service, stub):
        yield stub
    assert "Traceback" not in service.log()
    assert not holds_secret(service.log())


def sandbox(stub, tree=None, **spec):
    return new_workspace(stub, tree, env=THROUGH_THE_GATE, **spec)


@pytest.fixture(scope="module")
async def box(gated):
    async with sandbox(gated, image=default_image_name(DEFAULT_BASE_IMAGE)) as workspace:
        yield workspace


@pytest.fixture(scope="module")
async def owner(gated):
    """A sandbox whose spec has the credential."""
    async with sandbox(gated, allowed_hosts=["*"], credentials=CREDENTIALS) as workspace:
        yield workspace


async def test_pip_npm_git_curl_and_python_download_with_a_commands_credential(box, registry):
    url = registry.url
    output = await box.sh(
        f"""{PIP} -q -i {url}/simple tiny; python3 lib/tiny.py
        npm install --audit --registry {url} tiny >/dev/null; cat node_modules/tiny/index.js; echo
        for v in 0 2; do git -c protocol.version=$v clone -q {url}/repo/.git v$v; done
        cat v0/README v2/README
        curl -fsSO {url}/large
        python3 -c 'import urllib.request as r; print(r.urlopen("{url}/page.html").status)'""",
        **SET_UP,
    )
    assert output == "installed\n7\ncloned\ncloned\n200\n"
    assert await box.read("large") == (registry.folder / "large").read_bytes()
    posts = {request.path for request in registry.requests if request.command == "POST"}
    assert posts == {"/repo/.git/git-upload-pack", "/-/npm/v1/security/advisories/bulk"}


@pytest.mark.parametrize("scheme", ["url", "plain_url"])
async def test_only_downloads_reach_the_server(box, registry, scheme):
    url = f"{getattr(registry, scheme)}/open"
    uploads = [
        f"-d data {url}",
        f"-T /etc/passwd {url}",
        f"-X DELETE {url}",
        f"-X GET -d data {url}",
        f"-H 'X-HTTP-Method-Override: PUT' {url}",
        f"-H 'Upgrade: websocket' {url}",
        f"-H 'Content-Type: application/x-git-upload-pack-request' -d data {url}/git-upload-pack",
        f"--proxytunnel -d data {url}",
        f"--proxytunnel -H 'Host: other.test' {url}",
    ]
    script = "\n".join(f"{STATUS} {options}" for options in [*uploads, url, f"-I {url}"])
    output, ending = await box.attempt(script, **DOWNLOADS)
    assert output.split() == ["403"] * len(uploads) + ["200", "200"]
    assert [request.command for request in registry.requests] == ["GET", "HEAD"]
    assert ending.refused_hosts == ending.reached_hosts == ["localhost"]


async def test_each_request_of_one_connection_is_judged(box, registry):
    url = f"{registry.url}/open"
    output = await box.sh(
        f"curl -sS {url} --next -w '%{{num_connects}}' {url} --next -d data {url}", **DOWNLOADS
    )
    assert output.startswith("openopen0") and "is allowed only for downloads" in output
    assert [request.command for request in registry.requests] == ["GET", "GET"]


async def test_a_commands_credential_can_neither_push_nor_publish(box, registry):
    await box.sh(f"git clone -q {registry.url}/repo/.git pushed", **SET_UP)
    await box.write("pushed/package.json", json.dumps({"name": "p", "version": "1.0.0"}).encode())
    registry.requests.clear()
    address = registry.url.removeprefix("https:")
    for command in (
        "git push origin HEAD:refs/heads/pushed",
        f"npm publish --registry {registry.url} --{address}/:_authToken=any",
    ):
        output, ending = await box.attempt(command, cwd="pushed", **SET_UP)
        assert ending.code and "is allowed only for downloads" in output
    assert [request for request in registry.requests if request.command != "GET"] == []
    assert b"pushed" not in host_git(registry.folder / "repo", "branch")


async def test_the_specs_hosts_stay_open_and_their_tls_is_left_alone(gated, registry):
    tree = {"ca.pem": (registry.folder / "ca.pem").read_bytes()}
    async with sandbox(gated, tree, allowed_hosts=["127.0.0.1"]) as box:
        output = await box.sh(
            f"{STATUS} --cacert ca.pem -d data {registry.other_url}/open\n"
            f"{STATUS} -d data {registry.url}/open",
            allowed_hosts=["*"],
            downloads_only=True,
        )
    assert output == "200 403 "


async def test_a_commands_credential_goes_only_on_downloads_while_it_runs(gated, registry):
    page = f"{registry.url}/page.html"
    script = f"""
import http.client, os, time
connection = http.client.HTTPSConnection(os.environ["https_proxy"].removeprefix("http://"))
connection.set_tunnel("{registry.url.removeprefix("https://")}")
for step in ("during", "after"):
    connection.request("GET", "/page.html")
    with connection.getresponse() as response:
        response.read()
    os.symlink(str(response.status), step)
    while not os.path.exists("go"):
        time.sleep(0.02)
"""
    wait = "until [ -L {0} ]; do sleep 0.02; done; readlink {0}".format
    async with sandbox(gated, {"linger.py": script.encode()}, allowed_hosts=["localhost"]) as box:
        output = await box.sh(
            f"{STATUS} {page}; {STATUS} -d data {page}; python3 linger.py & {wait('during')}",
            credentials=CREDENTIALS,
            timeout=timedelta(seconds=30),
        )
        assert output == "200 401 200\n"
        assert await box.sh(f"touch go; {wait('after')}") == "401\n"


async def test_other_commands_work_while_one_has_a_credential(gated, registry):
    async with sandbox(gated, allowed_hosts=["localhost"]) as box:
        await box.attempt("sleep 60", exec_id="a", background=True, credentials=CREDENTIALS)
        assert await box.sh(f"curl -sS -d data {registry.url}/open") == "open"


async def test_a_specs_credential_goes_on_any_request_and_replaces_the_commands_own(
    owner, registry
):
    await owner.sh(f"""git clone -q {registry.url}/repo/.git; cd repo
        head -c 2000000 /dev/urandom >big; git add big
        git -c user.name=a -c user.email=a@example.com commit -qm big
        git push -q origin HEAD:refs/heads/big
        curl -fsS -u me:wrong -T big {registry.url}/upload""")
    pushed = host_git(registry.folder / "repo", "show", "big:big")
    assert pushed == registry.requests[-1].body == await owner.read("repo/big")


@pytest.mark.parametrize(
    ("greeting", "opening", "answer"),
    [
        (b"", b"SSH-2.0-client\r\n\r\n", b"SSH-2.0-server\r\n"),
        (b"220 ready\r\n", b"HELO client\r\n\r\n", b"250 ok\r\n"),
        (
            b"",
            b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n",
            b"HTTP/1.1 101 Go\r\nUpgrade: echo\r\nConnection: Upgrade\r\n\r\n",
        ),
    ],
    ids=["client-first", "server-first", "upgrade"],
)
async def test_other_protocols_pass_a_credential_by_but_are_no_downloads(
    gated, box, greeting, opening, answer
):
    heard = []

    async def talk(reader, writer):
        with closing(writer):
            writer.write(greeting)
            heard.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(answer)
            writer.write(await reader.readline())

    async with await asyncio.start_server(talk, "127.0.0.1") as server:
        host = f"localhost:{server.sockets[0].getsockname()[1]}"
        script = f"""
import os, socket, sys
connection = socket.create_connection(os.environ["http_proxy"][7:].split(":"))
connection.sendall(b"CONNECT {host} HTTP/1.0\\r\\n\\r\\n")
stream = connection.makefile("rb")
stream.readline(), stream.readline(), stream.read(int(sys.argv[1]))
connection.sendall({opening!r})
if stream.read({len(answer)}) == {answer!r}:
    connection.sendall(b"both ways\\n")
print(stream.read().decode())
""".encode()
        refusal = await box.sh("python3 - 0", stdin=script, **DOWNLOADS)
        assert "allowed only for downloads" in refusal and heard == []
        credentials = [pb.Credential(host=host, value=AUTHORIZATION)]
        async with sandbox(gated, allowed_hosts=["localhost"], credentials=credentials) as owner:
            assert await owner.sh(f"python3 - {len(greeting)}", stdin=script) == "both ways\n\n"
    assert len(heard) == 1 and not holds_secret(heard[0].decode())


async def test_a_credential_goes_to_no_other_host_and_not_in_clear_text(owner, registry):
    for target in (registry.other_url, registry.plain_url):
        await owner.sh(f"curl -fsSk --location-trusted {registry.url}/redirect?{target}/open")
    await owner.sh(f"curl -fsS --proxytunnel {registry.plain_url}/open")
    await owner.sh(f"curl -fsS -X TRACE {registry.url}/open")
    sent = [request.headers["Authorization"] for request in registry.requests]
    assert sent == [AUTHORIZATION, None, AUTHORIZATION, None, None, None]


async def test_a_credential_may_name_a_header_a_port_and_plain_http(box, registry):
    credentials = [
        pb.Credential(host=registry.plain_url, header="X-Api-Key", value="key-1234\r\n"),
        pb.Credential(host=registry.plain_url, value=AUTHORIZATION),
    ]
    output = await box.sh(
        f"{STATUS} {registry.plain_url}/page.html; {STATUS} {registry.url}/page.html",
        credentials=credentials,
        **DOWNLOADS,
    )
    assert output == "200 401 "
    assert [request.headers["X-Api-Key"] for request in registry.requests] == ["key-1234", None]


async def test_a_server_that_repeats_the_credential_gives_nothing_away(box, registry):
    output = await box.sh(f"curl -sSi {registry.url}/echo", **SET_UP)
    assert "302 Basic ***" in output and output.endswith('*", "end"]')
    assert "s3cret" not in output and TOKEN not in output and "session" not in output
    output, ending = await box.attempt(f"curl -s --compressed {registry.url}/echo/gzip", **SET_UP)
    assert ending.code and not output
    output = await box.sh(f"curl -sSi {registry.url}/echo/broken", **SET_UP)
    assert "it sent no HTTP answer" in output and not holds_secret(output)


async def test_a_server_that_fails_the_check_gets_no_request(box, registry):
    for tls in (
        server_context(trustme.CA(), "localhost"),
        server_context(registry.authority, "other.test"),
    ):
        with serving(registry.folder, tls, RegistryHandler) as server:
            output = await box.sh(f"curl -sSk https://localhost:{server.server_port}", **SET_UP)
        assert "its certificate fails the check" in output and "WORKCELL_SANDBOX_CA" in output
        assert server.requests == []


async def test_a_commands_own_authorities_are_still_trusted(gated, registry):
    tree = {"ca.pem": (registry.folder / "ca.pem").read_bytes()}
    async with sandbox(gated, tree, allowed_hosts=["*"], credentials=CREDENTIALS) as box:
        output = await box.sh(
            f"{STATUS} {registry.url}/page.html; {STATUS} {registry.other_url}/open",
            env={"CURL_CA_BUNDLE": "ca.pem"},
        )
    assert output == "200 200 "


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("host", {"host": PASSWORD, "value": "x"}),
        ("host", {"host": "*.example.com", "value": PASSWORD}),
        ("header", {"host": "localhost", "header": "Host", "value": PASSWORD}),
        ("value", {"host": "localhost", "value": f"{PASSWORD}\r\nHost: other.test"}),
        ("value", {"host": "localhost"}),
    ],
)
async def test_a_bad_credential_is_refused_without_being_quoted(gated, box, field, fields):
    credentials = [pb.Credential(**fields)]
    for call in (
        box.attempt("true", credentials=credentials),
        create(gated, credentials=credentials),
    ):
        with sandboxes.refused("INVALID_ARGUMENT", "BAD_CREDENTIAL") as error:
            await call
        assert f"credentials[0].{field}" in error.message and not holds_secret(error.message)


async def test_a_specs_credential_survives_a_restart_and_is_readable_nowhere(
    registry, engine, tmp_path
):
    service = ServiceProcess("sandbox_service", tmp_path, WORKCELL_POOL_SIZE=0, **registry.settings)
    spec = {"env": THROUGH_THE_GATE, "allowed_hosts": ["*"], "credentials": CREDENTIALS}
    both = f"{STATUS} {registry.url}/page.html; {STATUS} {registry.other_url}/open"
    try:
        async with service, service.channel() as channel:
            box = Workspace(Stub(channel), (await create(Stub(channel), "request", **spec)).id)
            await box.sh(f'{both}; cp "$CURL_CA_BUNDLE" trusted.pem')
            await service.kill()
        async with service, service.channel() as channel:
            box = Workspace(stub := Stub(channel), box.id)
            assert await box.sh(f"export CURL_CA_BUNDLE=trusted.pem; {both}") == "200 200 "
            assert (await create(stub, "request", **spec)).id == box.id
            with refused("ALREADY_EXISTS", "REQUEST_ID_IN_USE"):
                other = [pb.Credential(host="localhost", value="another")]
                await create(stub, "request", **spec | {"credentials": other})
            (listed,) = (await stub.ListSandboxes(pb.ListSandboxesRequest())).sandboxes
            assert listed.spec.credentials == [pb.Credential(host="localhost", value="[secret]")]
            inside, _ = await box.attempt(
                "cat /proc/*/environ /proc/*/cmdline; grep -ra '' /.workcell/state /tmp ~ ."
            )
        details = [engine.api.inspect_container(each["Id"]) for each in containers_of(service)]
        files = [path.read_text(errors="replace") for path in tmp_path.rglob("*") if path.is_file()]
        assert not any(map(holds_secret, [inside, json.dumps(details), *files]))
    finally:
        for container in containers_of(service):
            engine.api.remove_container(container["Id"], v=True, force=True)
