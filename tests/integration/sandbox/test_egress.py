"""Real clients in a sandbox, and Fetch, against servers that these tests start on loopback.

The operator lists 127.0.0.1, which stands in for a public address. A sandbox that allows the name
`localhost` must still be refused the same server as `127.0.0.1`.
"""

import asyncio
import json
import socket
import ssl
import subprocess
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest

from sandbox_service.drivers.docker.driver import DockerDriver
from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.egress.gate import Gate
from sandbox_service.egress.resolver import interface_networks
from sandbox_service.egress.settings import EgressSettings
from sandbox_service.instance import Instance
from sandbox_service.settings import DEFAULT_BASE_IMAGE, SandboxSettings
from tests.support.sandboxes import private_service
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE, eventually
from tests.support.web import PIP, THROUGH_THE_GATE, publish, publish_npm_listing, serving
from tests.support.workspace import new_workspace, refused, tar_of
from workcell.sandbox import v1 as pb

KIB = 1024
CA = "/workspace/ca.pem"
ENVIRONMENT = THROUGH_THE_GATE | dict.fromkeys(
    ["CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS"], CA
)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    publish(folder)
    subprocess.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        "-out ca.pem -subj /CN=localhost -addext subjectAltName=DNS:localhost",
        shell=True,
        cwd=folder,
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "ca.pem", folder / "key.pem")
    with serving(folder) as plain, serving(folder, tls) as secure:
        yield SimpleNamespace(
            folder=folder,
            plain=plain,
            http=f"http://localhost:{plain.server_port}",
            https=f"https://localhost:{secure.server_port}",
            other_http=f"http://127.0.0.1:{plain.server_port}",
            other_https=f"https://127.0.0.1:{secure.server_port}",
        )


@pytest.fixture(scope="module")
async def gated(web, tmp_path_factory):
    async with private_service(
        tmp_path_factory.mktemp("egress"),
        WORKCELL_EGRESS_PRIVATE_ADDRESSES="127.0.0.1",
        SSL_CERT_FILE=web.folder / "ca.pem",
    ) as (service, stub):
        yield stub
    assert "Traceback" not in service.log()


def sandbox(gated, web, hosts=("localhost",), image=DEBIAN_IMAGE, **spec):
    tree = {"ca.pem": (web.folder / "ca.pem").read_bytes()}
    return new_workspace(gated, tree, image=image, allowed_hosts=hosts, env=ENVIRONMENT, **spec)


@pytest.fixture(scope="module")
async def box(gated, web):
    async with sandbox(gated, web) as workspace:
        yield workspace


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.contract
async def test_curl_and_git_reach_an_allowed_host(box, web, scheme):
    url = getattr(web, scheme)
    assert await box.sh(f"curl -fsS {url}/page.html") == "<p>hello</p>"
    await box.sh(f"curl -fsSO {url}/large; curl -fsS --data-binary @large {url} | cmp - large")
    assert await box.read("large") == (web.folder / "large").read_bytes()
    assert await box.sh(f"git clone -q {url}/repo/.git {scheme}; cat {scheme}/README") == "cloned\n"


async def test_busybox_reaches_an_allowed_host(gated, web):
    async with sandbox(gated, web, image=BUSYBOX_IMAGE) as box:
        assert await box.sh(f"wget -qO- {web.http}/page.html") == "<p>hello</p>"
        output, _ = await box.attempt(f"wget -qO- {web.other_http}/page.html")
        assert "127.0.0.1 is not allowed" in output


async def test_pip(box, web):
    await box.sh(f"{PIP} -q -i {web.https}/simple tiny")
    assert await box.sh("python3 lib/tiny.py") == "installed\n"
    for options in (f"-i {web.other_https}", f"-vv -i {web.other_http}"):
        output, _ = await box.attempt(f"{PIP} {options}/simple tiny")
        assert "The host 127.0.0.1 is not allowed" in output


async def test_npm(gated, web):
    publish_npm_listing(web.folder, web.https)
    npm = "npm install --no-audit --no-fund --no-update-notifier --registry"
    async with sandbox(gated, web, image=default_image_name(DEFAULT_BASE_IMAGE)) as box:
        output, _ = await box.attempt(f"{npm} {web.other_https} tiny")
        assert "The host 127.0.0.1 is not allowed" in output
        await box.sh(f"{npm} {web.https} tiny")
        assert await box.read("node_modules/tiny/index.js") == b"7"


async def test_npm_ci_opens_more_connections_than_the_gate_carries_at_once(gated, web):
    wanted = {f"p{number}": "1.0.0" for number in range(300)}
    locked = {"": {"dependencies": wanted}}
    for name, version in wanted.items():
        manifest = json.dumps({"name": name, "version": version}).encode()
        packed = tar_of({"package/package.json": manifest}, mode="w:gz")
        (web.folder / f"{name}.tgz").write_bytes(packed)
        locked[f"node_modules/{name}"] = {"version": version, "resolved": f"{web.https}/{name}.tgz"}
    async with sandbox(gated, web, image=default_image_name(DEFAULT_BASE_IMAGE)) as box:
        await box.write("package.json", json.dumps(locked[""]).encode())
        lock = {"lockfileVersion": 3, "packages": locked}
        await box.write("package-lock.json", json.dumps(lock).encode())
        await box.sh(f"npm ci --no-audit --fetch-retries 0 --registry {web.https}")
        assert int(await box.sh("ls node_modules/*/package.json | wc -l")) == len(wanted)


@pytest.mark.contract
async def test_a_refusal_names_the_host(box, web):
    message = "The host 127.0.0.1 is not allowed: it is not in allowed_hosts."
    for command, shown in [
        (f"curl -sS {web.other_http}", message),
        (f"curl -sSv {web.other_https}", message),
        (f"curl -sS {web.other_https}", "403"),
        (f"git clone {web.other_http}/repo/.git refused", message),
        (f"git clone {web.other_https}/repo/.git refused", "127.0.0.1"),
    ]:
        output, ending = await box.attempt(command)
        assert shown in output
        assert ending.refused_hosts == ["127.0.0.1"]
    assert (await box.attempt(f"curl {web.http}"))[1].refused_hosts == []


async def test_an_exit_names_the_hosts_that_were_reached(gated, web):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with sandbox(gated, web, hosts=[]) as box:
            both = {"allowed_hosts": ["localhost", "127.0.0.1"]}
            command = f"curl {web.https}; curl http://127.0.0.1:{closed.getsockname()[1]}"
            _, first = await box.attempt(command, exec_id="first", **both)
            _, second = await box.attempt(f"curl {web.other_http} {web.http} {web.http}", **both)
            assert first.reached_hosts == ["localhost"]
            assert second.reached_hosts == ["127.0.0.1", "localhost"]
            assert (await box.attempt("true", **both))[1].reached_hosts == []
            # A caller that was away, or comes again, learns the same.
            assert (await box.attempt(command, exec_id="first", **both))[1] == first
            await box.attempt(f"curl {web.http}; touch done", exec_id="b", background=True, **both)
            await box.sh("until [ -e done ]; do sleep 0.02; done")
            assert (await box.attempt("", exec_id="b"))[1].reached_hosts == ["localhost"]


async def test_each_request_is_checked_and_goes_to_the_host_that_it_named(box, web):
    output = await box.sh(
        f"curl -sS -H 'Host: other.example.com' -U me:secret {web.http}/page.html {web.other_http}"
    )
    assert output.startswith("<p>hello</p>") and "not allowed" in output
    headers = web.plain.requests[-1].headers
    assert headers.get_all("Host") == [web.http.removeprefix("http://")]
    assert "Proxy-Authorization" not in headers


async def test_a_star_reaches_only_what_the_operator_allows(gated, web, tmp_path):
    async with sandbox(gated, web, hosts=["*"]) as box:
        assert await box.sh(f"curl -sS {web.other_http}/page.html") == "<p>hello</p>"
    web.plain.requests.clear()
    async with (
        private_service(tmp_path, WORKCELL_EGRESS_HOSTS="localhost") as (_, strict),
        sandbox(strict, web, hosts=["*"]) as box,
    ):
        for url, cause in [(web.http, "no public address"), (web.other_http, "EGRESS_HOSTS")]:
            assert cause in await box.sh(f"curl -sS {url}")
            with refused("PERMISSION_DENIED", "HOST_NOT_ALLOWED", cause):
                await strict.Fetch(pb.FetchRequest(url=url, allowed_hosts=["*"]))
    assert web.plain.requests == []


@pytest.mark.contract
async def test_a_grant_ends_with_its_command_and_cuts_its_connections(gated, web):
    async with sandbox(gated, web, hosts=[]) as box:
        await box.sh(
            f"""curl -sS -D head {web.http}/endless?granted >/dev/null 2>&1 &
            until [ -s head ]; do sleep 0.02; done; echo "$http_proxy" > proxy""",
            allowed_hosts=["localhost"],
        )
        await eventually(lambda: "granted" in web.plain.hung_up)
        assert "not allowed" in await box.sh(f'curl -sS -x "$(cat proxy)" {web.http}')


async def test_a_grant_that_ends_spares_the_sandboxs_own_connections(box, web):
    await box.sh(f"""curl -sS -D own {web.http}/endless?own >/dev/null 2>&1 & echo $! > pid
        until [ -s own ]; do sleep 0.02; done""")
    await box.sh(f"curl -fsS {web.other_http}", allowed_hosts=["localhost", "127.0.0.1"])
    await box.sh(f"curl -fsS {web.http}")
    assert "own" not in web.plain.hung_up
    await box.sh("kill $(cat pid)")
    await eventually(lambda: "own" in web.plain.hung_up)


async def test_connections_share_the_sandboxs_bandwidth(gated, web):
    limits = pb.Limits(network_bytes_per_second=4096 * KIB)
    async with sandbox(gated, web, limits=limits) as box:
        _, ending = await box.attempt(
            f"""curl -fsS -o one {web.https}/large & curl -fsS -o two {web.http}/large; wait
            curl -fsS --data-binary @one {web.http} | cmp - two"""
        )
    # 8 MiB in all, less a quarter of a second's burst. A loaded machine only makes it longer.
    assert ending.code == 0 and ending.duration.ToTimedelta() > timedelta(seconds=1.7)


async def test_connections_wait_their_turn_and_nonsense_is_answered(gated, web):
    script = f"""
import os, select, socket, urllib.parse
proxy = urllib.parse.urlsplit(os.environ["http_proxy"])
def ask(request):
    connection = socket.create_connection((proxy.hostname, proxy.port))
    connection.sendall(request)
    return connection
def status(connection):
    return connection.recv(4096).split()[1].decode()
print(*(status(ask(bad)) for bad in [b"\\x16\\3", b"GET / HTTP/1.0\\r\\n\\r\\n", b"x" * 70_000]))
conns = [ask(b"CONNECT localhost:{web.plain.server_port} HTTP/1.0\\r\\n\\r\\n") for _ in range(258)]
print(*set(map(status, conns[:256])), select.select(conns[256:], [], [], 0.2)[0])
conns[0].close()
print(status(conns[256]), select.select(conns[257:], [], [], 0.2)[0])
"""
    async with sandbox(gated, web) as box:
        assert await box.sh("python3", stdin=script.encode()) == "400 400 400\n200 []\n200 []\n"


@pytest.fixture
def gate():
    return Gate(EgressSettings(egress_private_addresses=["127.0.0.1"]), bytes(32))


async def test_only_a_silent_tunnel_gives_way(gate, web, monkeypatch):
    access = gate.access(["127.0.0.1"])

    async def connect(request=b""):
        """A client that reads the gate's answer, and nothing after it."""
        sent, received = asyncio.Queue(), []

        async def write(data):
            received.append(data)
            if len(received) > 1:
                await asyncio.Event().wait()

        sent.put_nowait(b"CONNECT 127.0.0.1:%d HTTP/1.0\r\n\r\n" % web.plain.server_port + request)
        task = asyncio.create_task(gate.serve(SimpleNamespace(read=sent.get, write=write), access))
        await eventually(lambda: len(received) == (2 if request else 1))
        return task

    tasks = [await connect(b"GET /large HTTP/1.1\r\n\r\n"), await connect(), await connect()]
    access.cut_idlest_tunnel()
    assert not (await asyncio.wait(tasks, timeout=0.1))[0]
    monkeypatch.setattr("sandbox_service.egress.access.IDLE_SECONDS", 0)
    access.cut_idlest_tunnel()
    await eventually(tasks[1].done)
    assert [task.cancel() for task in tasks] == [True, False, True]


async def test_the_engine_tells_its_hosts_addresses(tmp_path):
    settings = SandboxSettings.load(data_dir=tmp_path)
    with closing(Instance(settings, ephemeral=True)) as instance:
        driver = DockerDriver(instance, settings)
        found = await driver.host_networks()

        assert {*found} >= {*interface_networks()} and await driver.host_networks() is found
        assert all(network.num_addresses == 1 for network in found)


async def test_a_bad_pattern_is_refused(gated, box, web):
    with refused("INVALID_ARGUMENT", "BAD_HOST_PATTERN", web.http):
        await box.attempt("true", allowed_hosts=[web.http])
    with refused("INVALID_ARGUMENT", "BAD_HOST_PATTERN", web.http):
        async with sandbox(gated, web, hosts=[web.http]):
            pass


@pytest.fixture
def fetch(gated):
    def call(url, hosts=("localhost",), **fields):
        return gated.Fetch(pb.FetchRequest(url=url, allowed_hosts=hosts, **fields))

    return call


async def test_fetch_follows_redirects(fetch, web):
    reply = await fetch(f"{web.http}/redirect?{web.https}/redirect?/page.html")
    assert reply == pb.FetchResponse(
        status=200, url=f"{web.https}/page.html", content_type="text/html", body=b"<p>hello</p>"
    )
    assert (await fetch(f"{web.http}/missing")).status == 404


async def test_fetch_checks_each_hop(fetch, web):
    for url, hosts, host in [
        (web.http, [], "localhost"),
        (f"{web.http}/redirect?{web.other_http}", ["localhost"], "127.0.0.1"),
    ]:
        with refused("PERMISSION_DENIED", "HOST_NOT_ALLOWED", host):
            await fetch(url, hosts)


async def test_fetch_bounds_the_body(fetch, web):
    replies = await asyncio.gather(
        fetch(f"{web.http}/large", max_bytes=2**31),
        fetch(f"{web.http}/gzip?50000000"),
        fetch(f"{web.http}/gzip?100", max_bytes=100),
        fetch(f"{web.http}/page.html", max_bytes=3),
    )
    assert [(len(reply.body), reply.truncated) for reply in replies] == [
        (1_000_000, True),
        (1_000_000, True),
        (100, False),
        (3, True),
    ]


async def test_fetch_says_why_it_failed(fetch, web):
    with refused("DEADLINE_EXCEEDED", "FETCH_TIMEOUT", "0.2 s"):
        await fetch(f"{web.http}/endless", timeout=timedelta(seconds=0.2))
    with refused("FAILED_PRECONDITION", "HOST_UNREACHABLE", "redirects more than 10"):
        await fetch(f"{web.http}/redirect")
    with refused("FAILED_PRECONDITION", "HOST_UNREACHABLE", "certificate"):
        await fetch(web.other_https, ["*"])
    ftp = web.http.replace("http", "ftp")
    for url in ("", "page.html", ftp, f"{web.http}/redirect?{ftp}", web.http.replace("//", "//a@")):
        with refused("INVALID_ARGUMENT", "BAD_URL"):
            await fetch(url)
