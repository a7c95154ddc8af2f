"""A preview as an HTTP client sees it."""

import asyncio
import os
import signal
from urllib.parse import urlsplit

import httpx
import pytest

from sandbox_service.guest.layout import KERNEL_SERVER_PORT, PROXY_PORT
from sandbox_service.previews.server import MAX_ADMITTED_OF_SANDBOX, MAX_REQUESTS_OF_SANDBOX
from tests.integration.previews.support import preview, sandbox_with_app, start_app
from tests.support.sandboxes import MIB, Box, Stub, refused
from tests.support.services import ServiceProcess, eventually
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.slow


async def test_a_request_reaches_the_server_as_it_was_sent(box, http):
    url = await preview(box)
    sent = {"authorization": "Basic eDp5", "x-forwarded-for": "192.0.2.1"}

    seen = (await http.get(f"{url}echo?a=%2F..", headers=sent)).json()

    assert (seen["path"], seen["host"]) == ("/echo?a=%2F..", urlsplit(url).netloc)
    assert seen["authorization"] == "Basic eDp5" and "x-forwarded-for" not in seen
    assert (await http.head(url)).headers["content-length"] == "5"
    assert box.id not in url


async def test_a_large_body_passes_both_ways(box, http):
    body = os.urandom(20 * MIB)

    assert (await http.post(await preview(box), content=body)).content == body


async def test_more_requests_than_a_sandbox_takes_at_once_wait_their_turn(box):
    parts = urlsplit(await preview(box))

    async def ask():
        reader, writer = await asyncio.open_connection("127.0.0.1", parts.port)
        writer.write(f"GET /endless HTTP/1.1\r\nHost: {parts.netloc}\r\n\r\n".encode())
        return (await reader.readline()).split()[1], writer

    async def ask_and_leave():
        status, writer = await ask()
        writer.close()
        return status

    held = await asyncio.gather(*(ask() for _ in range(MAX_REQUESTS_OF_SANDBOX)))
    room = MAX_ADMITTED_OF_SANDBOX - MAX_REQUESTS_OF_SANDBOX
    more = [asyncio.create_task(ask_and_leave()) for _ in range(room + 1)]
    [one_too_many], waiting = await asyncio.wait(more, return_when=asyncio.FIRST_COMPLETED)
    assert one_too_many.result() == b"503"
    assert await box.output("echo commands go on")
    for _, writer in held:
        writer.close()
    assert {*(status for status, _ in held), *await asyncio.gather(*waiting)} == {b"200"}


async def test_a_burst_of_requests_waits_for_a_server_with_a_short_backlog(stub, http):
    async with await sandbox_with_app(stub) as own:
        url = await preview(own)
        await stub.Signal(pb.SignalRequest(sandbox_id=own.id, signal=signal.SIGSTOP))
        burst = asyncio.gather(*(http.get(url) for _ in range(30)))
        await asyncio.sleep(1)
        await stub.Signal(pb.SignalRequest(sandbox_id=own.id, signal=signal.SIGCONT))

        assert {response.status_code for response in await burst} == {200}


async def test_a_server_may_listen_on_ipv6_alone(box, http):
    server = box.exec("python3 -u -m http.server --bind ::1 8006")
    assert b"Serving" in (await server.read()).stdout

    assert (await http.get(await preview(box, 8006))).status_code == 200
    server.cancel()


async def test_a_response_streams_and_the_server_learns_of_a_hang_up(stub, http):
    async with await sandbox_with_app(stub) as own:
        async with http.stream("GET", f"{await preview(own)}endless") as response:
            assert await anext(response.aiter_bytes()) == b"tick"

        await eventually(lambda: own.output("ls"))


async def test_a_response_is_cut_off_and_not_ended_when_its_sandbox_goes(stub, http):
    own = await sandbox_with_app(stub)
    url = await preview(own)
    async with http.stream("GET", f"{url}endless") as response:
        await own.delete()
        with pytest.raises(httpx.TransportError):
            await response.aread()

    assert (await http.get(url)).status_code == 410


async def test_each_request_of_a_connection_goes_to_its_own_preview(box, stub, http):
    async with await sandbox_with_app(stub) as other:
        first = await http.get(await preview(box))
        await other.output("kill -9 -1")
        second = await http.get(await preview(other))

    assert first.extensions["network_stream"] is second.extensions["network_stream"]
    assert (first.status_code, second.status_code) == (200, 502)
    assert "No server is listening" in second.text


async def test_a_preview_expires_and_its_open_responses_with_it(box, http):
    url = await preview(box, seconds=2)
    async with http.stream("GET", f"{url}endless") as response:
        with pytest.raises(httpx.TransportError):
            await response.aread()

    async def has_expired():
        return (await http.get(url)).status_code == 410

    await eventually(has_expired, 5)


async def test_a_url_waits_out_a_pause(stub, http):
    async with await sandbox_with_app(stub) as own:
        url = await preview(own)
        await stub.PauseSandbox(pb.PauseSandboxRequest(sandbox_id=own.id))
        paused = await http.get(url)
        await stub.ResumeSandbox(pb.ResumeSandboxRequest(sandbox_id=own.id))
        await start_app(own, "again")

        assert (paused.status_code, paused.text) == (503, "This preview's sandbox is paused.\n")
        assert "App" in (await http.get(url)).text


async def test_only_the_exact_name_leads_anywhere(box, http):
    url = await preview(box)
    label = urlsplit(url).hostname.partition(".")[0]
    changed = ("b" if label[0] == "a" else "a") + label[1:]

    for host in (f"{changed}.localhost", f"x.{label}.localhost", f"{label}.test", "localhost", ""):
        assert (await http.get(url, headers={"host": host})).status_code == 404, host
    assert (await http.get(url, headers={"host": f"{label}.localhost:1@a.test"})).status_code == 404


async def test_headers_that_would_act_beyond_the_origin_are_dropped(box, http):
    wanted = {"Set-Cookie": "a=1; dOmain = localhost; Path=/", "X-Accel-Redirect": "/private"}
    wanted |= {"Clear-Site-Data": '"*"', "Origin-Agent-Cluster": "?0", "X-Own": "kept"}

    headers = (await http.get(f"{await preview(box)}echo", params=wanted)).headers

    assert (headers["set-cookie"], headers["x-own"]) == ("a=1; Path=/", "kept")
    assert (headers["origin-agent-cluster"], headers["referrer-policy"]) == ("?1", "same-origin")
    assert "x-accel-redirect" not in headers and "clear-site-data" not in headers


@pytest.mark.parametrize(
    "raw",
    [
        "SSH-2.0-OpenSSH\r\n\r\n",
        "HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n\r\n",
        "HTTP/1.1 100 Continue\r\n\r\n" * 100,
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
    ],
    ids=["not-http", "unasked-switch", "endless-interim", "two-lengths"],
)
async def test_a_malformed_response_is_a_bad_gateway(box, http, raw):
    assert (await http.get(f"{await preview(box)}raw", params={"bytes": raw})).status_code == 502


async def test_a_server_cannot_answer_the_next_request_of_a_connection(box, http):
    url, response = await preview(box), "HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n"

    assert (await http.get(f"{url}raw", params={"bytes": f"{response}a{response}b"})).text == "a"
    assert "App" in (await http.get(url)).text


@pytest.mark.parametrize("status", [204, 304])
async def test_a_response_with_no_body_claims_none(box, http, status):
    raw = f"HTTP/1.1 {status} X\r\nContent-Length: 999\r\n\r\n"

    response = await http.get(f"{await preview(box)}raw", params={"bytes": raw})

    assert response.status_code == status and "content-length" not in response.headers


@pytest.mark.parametrize("line", ["nonsense", "CONNECT a:1 HTTP/1.1", "GET http://a/ HTTP/1.1"])
async def test_the_port_is_no_proxy(box, line):
    parts = urlsplit(await preview(box))
    reader, writer = await asyncio.open_connection("127.0.0.1", parts.port)
    writer.write(f"{line}\r\nHost: {parts.netloc}\r\n\r\n".encode())

    assert await reader.readline() == b"HTTP/1.1 400 Bad Request\r\n"
    writer.close()


async def test_a_bad_request_for_a_preview_is_refused(box, stub):
    for port in (0, 65536, PROXY_PORT, KERNEL_SERVER_PORT):
        with refused("INVALID_ARGUMENT", "BAD_PORT"):
            await preview(box, port)
    with refused("INVALID_ARGUMENT", "ABOVE_CEILING"):
        await preview(box, seconds=10**6)
    with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
        await preview(Box(Stub(stub.channel, "other"), box.id))


async def test_a_url_outlives_the_service(tmp_path, http):
    async with ServiceProcess("sandbox_service", tmp_path, WORKCELL_POOL_SIZE=0) as service:
        async with service.channel() as channel:
            url = await preview(own := await sandbox_with_app(Stub(channel)))
        await service.kill()
        await service.start()
        async with service.channel() as channel, Box(Stub(channel), own.id):
            assert "App" in (await http.get(url)).text
