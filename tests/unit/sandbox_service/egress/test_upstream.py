"""The gate behind a proxy. The name server is a fake, and every server is on loopback."""

import asyncio
import socket
import ssl
from contextlib import closing
from types import SimpleNamespace

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from sandbox_service.egress.gate import Gate
from sandbox_service.egress.rules import looks_internal
from sandbox_service.egress.settings import EgressSettings
from sandbox_service.egress.upstream import UpstreamProxies
from tests.support.proxy import TOKEN, company_proxy
from tests.support.registry import server_context
from tests.support.web import serving
from workcell.errors import ConfigurationError

KNOWN = {
    "private.test": ["127.0.0.1"],
    "mixed.test": ["::1", "127.0.0.1"],
    "known.test": ["127.0.0.2"],
}


@pytest.fixture
async def network(tmp_path, monkeypatch):
    """`secure` has a certificate for `known.test`, and `public.test` that only the proxy knows."""

    def name_server(host, *arguments, real=socket.getaddrinfo, **options):
        if host == "127.0.0.1":
            return real(host, *arguments, **options)
        if host not in KNOWN:
            raise socket.gaierror(socket.EAI_AGAIN, "")
        return [(0, 0, 0, "", (address, 0)) for address in KNOWN[host]]

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "page").write_text("hello")
    with (
        serving(tmp_path) as plain,
        serving(tmp_path, server_context(authority, "public.test", "known.test")) as secure,
        serving(tmp_path, server_context(authority, "wiki.internal")) as inner,
    ):
        async with company_proxy({each.server_port for each in (plain, secure, inner)}) as proxy:

            def gate(variables=None, **settings):
                proxies = UpstreamProxies.from_environment(proxy.variables | (variables or {}))
                settings = EgressSettings(sandbox_ca=tmp_path / "ca.pem", **settings)
                return Gate(settings, bytes(32), None, proxies)

            yield SimpleNamespace(
                gate=gate,
                proxy=proxy,
                plain=plain.server_port,
                secure=secure.server_port,
                inner=inner.server_port,
                private_requests=lambda: plain.requests + inner.requests,
            )


async def ask(gate, line, hosts=("*",), then="", is_operators=False):
    """All that the gate answers. A tunnel is closed as soon as it is open."""
    sent, received = asyncio.Queue(), []

    async def write(data):
        received.append(data)
        if data.startswith(b"HTTP/1.1 200 Connection"):
            sent.put_nowait(b"")

    sent.put_nowait(f"{line} HTTP/1.1\r\nHost: ignored\r\n\r\n{then}".encode())
    access = gate.access(hosts, is_operators=is_operators)
    await gate.serve(SimpleNamespace(read=sent.get, write=write), access)
    return b"".join(received).decode()


async def get_through_tunnel(gate, host, *, tls=True):
    """As a client that accepts any certificate."""
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    gates_reader, gates_writer = await asyncio.open_connection(sock=theirs)

    async def serve():
        async def write(data):
            gates_writer.write(data)

        with closing(gates_writer):
            connection = SimpleNamespace(read=lambda: gates_reader.read(65536), write=write)
            await gate.serve(connection, gate.access(["*"]))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(serve())
        with closing(writer):
            writer.write(f"CONNECT {host}:443 HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
            await reader.readuntil(b"\r\n\r\n")
            if tls:
                careless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
                await writer.start_tls(careless)
            writer.write(b"GET /page HTTP/1.0\r\n\r\n")
            return (await reader.read()).decode()


@pytest.mark.parametrize("host", ["public.test", "known.test"])
async def test_a_name_that_the_proxy_comes_to_resolve_to_a_private_server_leads_nowhere(
    network, host
):
    gate, leads_to = network.gate(egress_private_addresses=["127.0.0.2"]), network.proxy.leads_to
    leads_to[443] = [network.secure, network.inner, network.inner]
    assert "hello" in await get_through_tunnel(gate, host)
    assert "certificate fails" in await get_through_tunnel(gate, host)

    leads_to[443] = [network.plain] * 2
    assert " 403 " in await get_through_tunnel(gate, host, tls=False)

    leads_to[443], leads_to[80] = [network.secure, network.plain], [network.plain] * 2
    assert "hello" in await ask(gate, f"GET http://{host}/page")
    assert " 403 " in await ask(gate, f"GET http://{host}/page")
    assert not network.private_requests()
    assert {*network.proxy.asked} == {f"CONNECT {host}:443"}


async def test_on_another_port_the_proxy_gets_the_address_that_was_checked(network):
    gate = network.gate(egress_private_addresses=["127.0.0.2"])
    assert " 200 " in await ask(gate, f"CONNECT known.test:{network.plain}")
    assert network.proxy.asked == [f"CONNECT 127.0.0.2:{network.plain}"]


async def test_a_name_that_only_the_proxy_resolves_needs_tls_or_the_operators_word(network):
    gate = network.gate()
    url = f"http://stranger.test:{network.plain}/page"
    for hosts, is_operators in [(["*"], True), (["*.test"], True), (["stranger.test"], False)]:
        assert " 403 " in await ask(gate, f"GET {url}", hosts, is_operators=is_operators)
    assert f"GET {url}" not in network.proxy.asked

    assert "hello" in await ask(gate, f"GET {url}", ["stranger.test"], is_operators=True)
    assert "hello" in await ask(network.gate(egress_hosts=["*", "stranger.test"]), f"GET {url}")


async def test_the_proxy_is_never_asked_for_what_the_gate_refuses(network):
    gate, port = network.gate(), network.plain
    for host in ("127.0.0.1", "private.test", "mixed.test", "wiki", "wiki.internal"):
        for line in (f"CONNECT {host}:{port}", f"GET http://{host}:{port}/page"):
            assert "no public address" in await ask(gate, line, [host], is_operators=True)
    assert "allowed_hosts" in await ask(gate, f"CONNECT public.test:{port}", ["other.test"])
    listed = network.gate(egress_private_addresses=["127.0.0.1"])
    assert " 403 " in await ask(listed, f"CONNECT {network.proxy.address}")
    assert " 403 " in await ask(listed, f"TRACE http://private.test:{port}/")
    assert network.proxy.asked == []


async def test_the_proxy_gets_one_request_and_no_choice_of_a_refused_address(network):
    gate, port = network.gate(egress_private_addresses=["127.0.0.1"]), network.plain
    second = f"GET http://other.test:{port}/page HTTP/1.1\r\nHost: other.test\r\n\r\n"
    for host in ("private.test", "mixed.test"):
        line = f"GET http://{host}:{port}/page"
        assert "hello" in await ask(gate, line, [host], second, is_operators=True)
    assert network.proxy.asked == [
        f"GET http://{host}:{port}/page" for host in ("private.test", "127.0.0.1")
    ]


async def test_a_proxys_failure_names_its_cure_and_never_its_password(network):
    async def answers(value, port=network.plain):
        variables = {"https_proxy": value, "http_proxy": value} if value else {}
        gate = network.gate(variables, egress_private_addresses=["127.0.0.1"])
        lines = f"CONNECT private.test:{port}", f"GET http://private.test:{port}/blocked"
        return [await ask(gate, line) for line in lines]

    address = network.proxy.address
    assert all("wants a user and password" in each for each in await answers(address))
    assert all("does not accept" in each for each in await answers(f"a:b@{address}"))
    _, page = await answers("")
    assert "Proxy-Authorization: Basic ***" in page and TOKEN.decode() not in page
    with socket.create_server(("127.0.0.1", 0)) as unknown_to_proxy:
        assert "NO_PROXY" in (await answers("", unknown_to_proxy.getsockname()[1]))[0]


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("*", ["a.test", "192.0.2.1"], []),
        ("A.test., .b.test *.c.test", ["a.test", "x.a.test", "b.test", "x.c.test"], ["xa.test"]),
        ("a.test:443,b.test:8443", ["a.test"], ["b.test"]),
        ("192.0.2.0/24,[2001:db8::1]:443,::1", ["192.0.2.9", "2001:db8::1", "::1"], ["a.test"]),
    ],
)
def test_no_proxy(no_proxy, direct, proxied):
    proxies = UpstreamProxies.from_environment({"ALL_PROXY": "proxy:3128", "NO_PROXY": no_proxy})
    assert [h for h in direct + proxied if proxies.choose(h, 443, is_tunnel=True)] == proxied


def test_the_lower_case_variable_wins_and_socks_is_not_used():
    variables = {"https_proxy": "a:1\r\n", "HTTPS_PROXY": "b:2", "all_proxy": "socks5://c:3"}
    proxies = UpstreamProxies.from_environment(variables)
    assert [(proxy.host, proxy.port) for proxy in proxies.all] == [("a", 1)]
    with pytest.raises(ConfigurationError, match="HTTPS_PROXY must be an http"):
        UpstreamProxies.from_environment({"HTTPS_PROXY": "socks5://c:3"})


@given(st.text(":/@[]%#?a1. "), st.text(":/[]*.,a1 "))
def test_any_value_is_read_or_refused_without_being_quoted(rest, no_proxy):
    variables = {"https_proxy": f"http://user:s3cret{rest}@proxy:1", "no_proxy": no_proxy}
    try:
        shown = UpstreamProxies.from_environment(variables).choose("a", 1, is_tunnel=True)
    except ConfigurationError as error:
        shown = error
    assert "s3cret" not in repr(shown)


def test_names_that_look_internal():
    internal = ["wiki", "a.b.internal", "db.svc", "10.0.0.1.a.test", "app-192-168-0-1.a.test"]
    public = ["example.com", "internal.example.com", "v1.2.3.4.5.test", "a-110-0-0-1.test"]
    assert list(filter(looks_internal, internal + public)) == internal
