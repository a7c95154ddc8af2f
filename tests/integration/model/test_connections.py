"""Proxies, certificates and broken HTTP, on the way to a model's server."""

import asyncio
import base64
import contextlib
import gzip
import socket
import ssl
from urllib.parse import quote

import psutil
import pytest
import trustme
import uvloop

from agent_service.model.connections import Connections
from tests.support.proxy import company_proxy
from tests.support.services import eventually
from workcell.errors import ConfigurationError

KEY = "the-providers-key"
HELLO = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello"
# Loopback all the same, but not one of the names for which a proxy is never used.
HOST = "127.0.0.2"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, from an authority that SSL_CERT_FILE names."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", HOST).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


@contextlib.asynccontextmanager
async def answering(reply, tls=None, host="127.0.0.1"):
    """Gives its port, and the heads of the requests that it gets. It hangs up after each reply."""
    heads = []

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
            writer.write(reply)

    async with await asyncio.start_server(serve, host, 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1], heads


async def get(url, limit=100):
    async with (
        contextlib.aclosing(Connections(url, KEY)) as connections,
        connections.request("GET", "/models") as response,
    ):
        return response.status_code, await response.read(limit)


@pytest.mark.parametrize("to_proxy", ["http", "https"])
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_request_goes_through_the_proxy(tls, monkeypatch, scheme, to_proxy):
    async with (
        answering(HELLO, tls if scheme == "https" else None) as (port, heads),
        company_proxy([port], tls if to_proxy == "https" else None) as proxy,
    ):
        monkeypatch.setenv(f"{scheme}_proxy", proxy.variables["https_proxy"])
        assert await get(f"{scheme}://{HOST}:{port}") == (200, b"hello")
    assert len(proxy.asked) == 1
    assert KEY in heads[0] and "Proxy-Authorization" not in heads[0]


async def test_a_tunnel_hides_the_key_and_its_refusal_hides_the_password(monkeypatch):
    async with answering(b"HTTP/1.1 407 Who\xe9\r\nContent-Length: 0\r\n\r\n") as (port, heads):
        monkeypatch.setenv("ALL_PROXY", f"staff:hunter2@127.0.0.1:{port}")
        with pytest.raises(ConnectionError, match=r"^the proxy answered 407 Who\?$"):
            await get(f"https://{HOST}:{port}")
    assert heads[0].startswith("CONNECT") and KEY not in heads[0]


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("password", ["sécret", "s€cret"])
async def test_a_proxys_password_is_sent_as_utf_8(monkeypatch, scheme, password):
    async with answering(b"") as (port, heads):
        monkeypatch.setenv("all_proxy", f"http://staff:{quote(password)}@127.0.0.1:{port}")
        with pytest.raises(ConnectionError, match="hung up"):
            await get(f"{scheme}://{HOST}:{port}")
    token = base64.b64encode(f"staff:{password}".encode()).decode()
    assert f"Proxy-Authorization: Basic {token}\r\n" in heads[0]


@pytest.mark.parametrize(
    ("no_proxy", "is_direct"),
    [
        ("a.invalid, *", True),
        (HOST, True),
        ("10.0.0.0/8 127.0.0.0/24", True),
        (f"{HOST}/32", True),
        (HOST + ":{port}", True),
        (f"http://{HOST}", True),
        (f"{HOST}:1,7.0.0.2,127.0.1.0/24,,", False),
    ],
)
async def test_no_proxy(monkeypatch, no_proxy, is_direct):
    async with answering(HELLO, host=HOST) as (port, direct), answering(HELLO) as (proxy, _):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy}")
        monkeypatch.setenv("no_proxy", no_proxy.format(port=port))
        await get(f"http://{HOST}:{port}")
    assert bool(direct) == is_direct


@pytest.mark.parametrize("address", ["socks5://a:hunter2@127.0.0.1:1", "http://a:hunter2@[", "://"])
def test_a_proxy_that_cannot_be_used_is_named(monkeypatch, address):
    monkeypatch.setenv("https_proxy", address)
    with pytest.raises(ConfigurationError, match=r"http or https URL.*_PROXY") as caught:
        Connections(f"https://{HOST}", KEY)
    assert "hunter2" not in str(caught.value)


async def test_only_a_trusted_certificate_gets_the_key(tls, monkeypatch):
    async with answering(HELLO, tls) as (port, heads):
        assert await get(f"https://127.0.0.1:{port}") == (200, b"hello")
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(ConnectionError, match="certificate verify failed"):
            await get(f"https://127.0.0.1:{port}")
    assert len(heads) == 1


async def test_a_redirect_is_not_followed():
    moved = b"HTTP/1.1 307 Moved\r\nLocation: /other\r\nContent-Length: 0\r\n\r\n"
    async with answering(moved) as (port, _):
        assert await get(f"http://127.0.0.1:{port}") == (307, b"")


async def test_a_compressed_reply_is_read_up_to_the_limit():
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nLong: %b\r\n\r\n" % (b"x" * 20_000)
    async with answering(head + gzip.compress(bytes(10_000_000))) as (port, _):
        assert await get(f"http://127.0.0.1:{port}") == (200, bytes(100))


async def test_what_came_just_before_a_hang_up_is_read():
    cut = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n"
    async with answering(cut) as (port, _):
        assert await get(f"http://127.0.0.1:{port}", limit=5) == (200, b"hello")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"", "hung up without a reply"),
        (b"SSH-2.0\r\n\r\n", "not valid HTTP"),
        (HELLO[:-1], "broke off"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", "not valid|broke off"),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\nplain text", "not valid|broke off"),
    ],
)
async def test_a_broken_reply_is_named(reply, cause):
    async with answering(reply) as (port, _):
        with pytest.raises(ConnectionError, match=cause):
            await get(f"http://127.0.0.1:{port}")


async def test_a_refused_connection_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match=r"^Connection refused$"):
            await get(f"http://127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_upload_that_is_given_up_leaves_no_socket_open(tls, scheme):
    """The server has stopped reading, so a polite close would wait for ever."""

    async def upload(port):
        async with (
            contextlib.aclosing(Connections(f"{scheme}://127.0.0.1:{port}", KEY)) as connections,
            connections.request("POST", "/", bytes(32_000_000)),
        ):
            pass

    async def give_up():
        accepted = asyncio.Queue()
        context = tls if scheme == "https" else None
        server = await asyncio.start_server(
            lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0, ssl=context
        )
        address = server.sockets[0].getsockname()
        uploading = asyncio.create_task(upload(address[1]))
        reader, writer = await accepted.get()
        await reader.readuntil(b"\r\n\r\n")
        uploading.cancel()
        await asyncio.wait([uploading])

        async def is_closed():
            return all(each.raddr != address for each in psutil.Process().net_connections())

        try:
            await eventually(is_closed)
        finally:
            writer.transport.abort()
            server.close()

    uvloop.run(give_up())  # as the service does, since each loop closes in its own way
