"""What becomes of a connection on which little happens, and who may open one from a page."""

import asyncio
from contextlib import suppress

import pytest
from starlette.responses import PlainTextResponse

from agent_service.frontends import server
from tests.integration.frontends.support import PausedTurn
from tests.support.services import AUTH, TOKEN, WAIT_SECONDS
from workcell import Client
from workcell.agent import v1 as pb
from workcell.settings import Settings

HEADER_SECONDS = 0.2
WHOLE = b"GET / HTTP/1.1\r\nhost: x\r\n\r\n"


@pytest.fixture
async def connection(monkeypatch):
    async def app(scope, receive, send):
        await asyncio.sleep(3 * HEADER_SECONDS if scope["path"] == "/slow" else 0)
        await PlainTextResponse("served")(scope, receive, send)

    monkeypatch.setattr(server, "HEADER_SECONDS", HEADER_SECONDS)
    async with server.serving_http(app, "127.0.0.1:0", Settings(), plaintext=False) as url:
        reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
        yield reader, writer
        writer.close()


@pytest.mark.parametrize(
    ("opening", "drip"),
    [
        (b"", b""),
        (b"GET / HTTP/1.1\r\nhos", b""),
        (b"GET / HTTP/1.1\r\nhos", b"x"),
        (WHOLE + b"GET / HTTP/1.1\r\nhos", b"x"),
        (b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 999999\r\n\r\n", b"x"),
    ],
)
async def test_a_request_that_never_becomes_whole_is_hung_up_on(connection, opening, drip):
    reader, writer = connection
    writer.write(opening)
    closed = asyncio.create_task(reader.read())
    async with asyncio.timeout(server.IDLE_SECONDS / 5):
        while not (await asyncio.wait([closed], timeout=HEADER_SECONDS / 4))[0]:
            writer.write(drip)

    with suppress(ConnectionError):
        assert closed.result().count(b"served") == opening.count(b"\r\n\r\n")


async def test_a_slow_handler_and_an_idle_connection_are_left_alone(connection):
    reader, writer = connection
    writer.write(WHOLE.replace(b"/ ", b"/slow "))
    await reader.readuntil(b"served")
    await asyncio.sleep(2 * HEADER_SECONDS)
    writer.write(WHOLE)

    assert b"200 OK" in await reader.readuntil(b"served")


async def test_only_a_caller_that_asks_gets_empty_messages_and_the_client_hides_them(frontend):
    async def kinds(metadata):
        request = pb.RunCommandRequest(command="sleep 0.6")
        replies = frontend.stack.stub.RunCommand(request, metadata=metadata)
        return [reply.piece.WhichOneof("event") async for reply in replies]

    async def through_the_client():
        async with Client(frontend.agent.address, token=TOKEN) as client:
            return [piece.WhichOneof("event") async for piece in client.run_command("sleep 0.6")]

    asking, *others = await asyncio.gather(
        kinds((*AUTH, ("workcell-heartbeats", "true"))), kinds(AUTH), through_the_client()
    )

    assert set(asking[:-1]) == {None} and asking[-1] == "exit"
    assert others == [["exit"], ["exit"]]


async def test_a_reply_that_waits_for_its_task_begins_with_blank_lines(frontend):
    paused = PausedTurn()
    async with frontend.http.stream(
        "POST", "/run-task", json={"goal": frontend.script([paused.turn])}
    ) as r:
        paused.released.set()
        await asyncio.wait_for(r.aread(), WAIT_SECONDS)

    assert r.text.startswith("\n") and r.json()["output"] == "Done."


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:8080", "http://127.0.0.1:8080", 200),
        ("localhost:8080", "http://localhost:8080", 200),
        ("[::1]:80", "http://[::1]", 200),
        ("localhost:8080", "http://localhost:3000", 403),
        ("localhost:8080", "https://localhost:8080", 403),
        ("rebound.example:8080", "http://rebound.example:8080", 403),
        ("localhost:8080", "null", 403),
    ],
)
async def test_the_ports_own_origin_is_allowed_unless_dns_vouches(frontend, host, origin, status):
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    headers = {"host": host, "origin": origin, "accept": "application/json, text/event-stream"}

    assert (await frontend.http.post("/mcp", json=ping, headers=headers)).status_code == status
