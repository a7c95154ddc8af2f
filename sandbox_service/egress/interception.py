"""Reads each HTTP request of a connection, to limit it to downloads and to add credentials.

What the server gets is written anew from what was parsed and judged, so the two can't disagree.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from urllib.parse import urlsplit

import h11

from sandbox_service.egress import downloads
from sandbox_service.egress.access import Access, Tunnel, error_response, refusal, unreachable
from sandbox_service.egress.connections import (
    ByteStream,
    Connector,
    Headers,
    Server,
    both_ways,
    relay,
)
from sandbox_service.egress.dialing import authority
from sandbox_service.egress.redaction import Redactor, UnsafeAnswerError, body_filter
from workcell._server.credentials import HostCredential
from workcell._server.hosts import canonical_host
from workcell.errors import WorkcellError

MAX_HEAD_BYTES = 64 * 1024
BODY_SECONDS = 60  # for a body that is judged, while it has one of the sandbox's few buffers
# A client that is still sending would otherwise meet a reset, and never read the answer.
LINGER_SECONDS = 2
# Below the 5 s after which Apache and Node close an idle connection.
REUSE_SECONDS = 4

_HOP_HEADERS = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer"}
_REWRITTEN = {b"host", b"content-length", b"transfer-encoding", b"expect", b"proxy-authorization"}
# Java's clients offer these unasked, and carry on without them.
_OPTIONAL_UPGRADE = re.compile(rb"h2c|tls/[\d.]+", re.IGNORECASE)
_ECHOING_METHODS = (b"TRACE", b"TRACK")
_PROXIED = "is behind a proxy"


class Peer:
    """One end of an HTTP/1.1 connection."""

    def __init__(self, connection: ByteStream, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.connection = connection
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.connection.read())
        return event

    async def body(self) -> AsyncIterator[bytes]:
        """Leaves out trailers."""
        while self.http.their_state is h11.SEND_BODY:
            if isinstance(event := await self.receive(), h11.Data):
                yield bytes(event.data)

    async def send(self, event: h11.Event) -> None:
        await self.connection.write(self.http.send(event) or b"")

    async def send_body(self, data: bytes) -> None:
        if data:
            await self.send(h11.Data(data))

    def start_next(self) -> bool:
        """False if the connection can carry no other request."""
        if is_done := self.http.our_state is h11.DONE and self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return is_done


class _NoAnswerError(Exception):
    """The server hung up, or sent something other than HTTP, before its answer began."""


class Interceptor:
    def __init__(
        self,
        client: ByteStream,
        connect: Connector,
        access: Access,
        tunnel: Tunnel,
        *,
        is_tls: bool,
    ) -> None:
        self._client = Peer(client, h11.SERVER)
        self._connect = connect
        self._access = access
        self._tunnel = tunnel
        self._is_tls = is_tls
        self._server: Server | None = None
        self._reusable_until = 0.0

    async def run(self) -> None:
        """Raises OSError if an answer was cut off."""
        try:
            while request := await self._next_request():
                await self._exchange(request)
                if not self._client.start_next():
                    break
        except WorkcellError as error:
            if self._client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
                raise ConnectionAbortedError from None
            await self._client.connection.write(error_response(error))
        except h11.ProtocolError:
            raise ConnectionAbortedError from None
        finally:
            self._hang_up()
        if self._client.http.their_state in (h11.SEND_BODY, h11.ERROR):
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while await self._client.connection.read():
                        pass

    async def _next_request(self) -> h11.Request | None:
        host = self._tunnel.host
        try:
            request = await self._client.receive()
        except h11.RemoteProtocolError:
            raise self._refusal("this is not an HTTP/1.1 request") from None
        if not isinstance(request, h11.Request):
            return None
        if not request.target.startswith(b"/") or b"#" in request.target:
            raise self._refusal("the request's target is not a path")
        if _named_host(request, default=host) != host:
            raise self._refusal("the Host header names another host")
        headers = [
            (name, value)
            for name, value in request.headers.raw_items()
            if name.lower() != b"upgrade" or not _OPTIONAL_UPGRADE.fullmatch(value)
        ]
        return h11.Request(
            method=request.method,
            target=request.target,
            headers=headers,
            http_version=request.http_version,
        )

    async def _exchange(self, request: h11.Request) -> None:
        objection, body = downloads.head_objection(request), bytearray()
        self._admit(objection)
        if self._client.http.they_are_waiting_for_100_continue:
            await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        async with AsyncExitStack() as buffer:
            if request.method == b"POST" and not objection:
                await buffer.enter_async_context(self._access.buffers)
                async with asyncio.timeout(BODY_SECONDS):
                    async for data in self._client.body():
                        body += data
                        if len(body) > downloads.MAX_BODY_BYTES:
                            break
                objection = await asyncio.to_thread(downloads.body_objection, request, bytes(body))
            # A server that misreads a body could take the next request, and its credential, for
            # more of it. So only what is safe to repeat shares a connection.
            is_repeatable = request.method != b"POST" and not objection
            if not is_repeatable or time.monotonic() > self._reusable_until:
                self._hang_up()
            for is_last_try in (not self._server, True):
                self._server = self._server or await self._connect(tls=self._is_tls)
                self._admit(objection)  # again, since a command may have ended meanwhile
                try:
                    await self._forward(request, body, not objection, self._server, buffer.aclose)
                    break
                except _NoAnswerError:
                    self._hang_up()
                    if is_last_try:
                        raise unreachable(self._tunnel.host, "it sent no HTTP answer") from None
                except UnsafeAnswerError as error:
                    self._access.contacts.note_refused(self._tunnel.host)
                    raise unreachable(self._tunnel.host, str(error)) from None
        self._tunnel.may_upload = False
        if not is_repeatable:
            self._hang_up()

    def _admit(self, objection: str | None) -> None:
        host = self._tunnel.host
        if not self._access.allows(host):
            raise refusal(host, self._access, "it is not in allowed_hosts")
        if objection and not self._access.allows_uploads(host):
            raise self._refusal(objection)
        self._tunnel.may_upload = bool(objection)

    async def _forward(
        self,
        request: h11.Request,
        start_of_body: bytearray,
        is_download: bool,
        connection: Server,
        free_buffer: Callable[[], Awaitable[None]],
    ) -> None:
        client, server = self._client, Peer(connection, h11.CLIENT)
        is_upgrade = any(name == b"upgrade" for name, _ in request.headers)
        credentials: list[HostCredential] = []
        temporary = False
        if connection.proxy and request.method.upper() in _ECHOING_METHODS:
            raise refusal(self._tunnel.host, self._access, "TRACE is not passed on", _PROXIED)
        # The answer to either could hold the credential in a form that can't be redacted.
        if not is_upgrade and request.method.upper() not in _ECHOING_METHODS:
            credentials, temporary = self._access.credentials(
                self._tunnel, is_tls=self._is_tls, is_download=is_download
            )
        # A proxy that took the answer for an ordinary one would obey the bytes that follow it.
        is_upgrade &= not connection.proxy
        headers = self._request_headers(request, credentials)
        if connection.proxy:
            headers = [(name, value) for name, value in headers if name.lower() != b"upgrade"]
        headers += [(b"Connection", b"Upgrade")] * is_upgrade

        async def upload() -> None:
            with suppress(OSError):  # A server may answer, and hang up, before it has read all.
                await server.send(connection.addressed(request.method, request.target, headers))
                await server.send_body(bytes(start_of_body))
                start_of_body.clear()
                await free_buffer()
                async for data in client.body():
                    await server.send_body(data)
                await server.send(h11.EndOfMessage())
                # To notice a client that goes away. Requests that it sends ahead can wait.
                if not client.http.trailing_data[0]:
                    client.http.receive_data(data := await client.connection.read())
                    if not data:
                        connection.end_writing()
                        return
                await asyncio.Event().wait()

        await both_ways(upload(), self._answer(server, connection, credentials, temporary))
        if client.http.our_state is h11.SWITCHED_PROTOCOL:
            await client.connection.write(server.http.trailing_data[0])
            await connection.write(client.http.trailing_data[0])
            await relay(client.connection, connection)
        elif server.start_next() and not server.http.trailing_data[0]:
            self._reusable_until = time.monotonic() + REUSE_SECONDS
        else:
            self._hang_up()

    def _request_headers(self, request: h11.Request, credentials: list[HostCredential]) -> Headers:
        host, port = self._tunnel.host, self._tunnel.port
        named = authority(host, None if port == (443 if self._is_tls else 80) else port)
        given = dict(request.headers)
        framing = [name for name in (b"transfer-encoding", b"content-length") if name in given][:1]
        added = [(each.header.encode(), each.value.encode()) for each in credentials]
        if credentials:
            added.append((b"accept-encoding", b"identity"))
        dropped = _HOP_HEADERS | _REWRITTEN | {downloads.folded(name) for name, _ in added}
        return [
            (b"Host", named.encode()),
            *(
                (name, value)
                for name, value in request.headers.raw_items()
                if downloads.folded(name) not in dropped
                and not (credentials and downloads.is_override(name))
            ),
            *((name.title(), value) for name, value in added),
            *((name.title(), given[name]) for name in framing),
        ]

    async def _answer(
        self, server: Peer, connection: Server, credentials: list[HostCredential], temporary: bool
    ) -> None:
        response, host = await _response(server), self._tunnel.host
        if why := connection.proxy_rejection(response.status_code):
            raise self._access.contacts.note_error(host, unreachable(host, why))
        values = [credential.value for credential in credentials]
        values += connection.secrets_in_answer(response.status_code)
        redact = Redactor(values).whole
        # A session would outlive the command, and would not be limited to downloads.
        dropped = _HOP_HEADERS | ({b"set-cookie"} if temporary else set())
        headers = [
            (redact(name), redact(value))
            for name, value in response.headers.raw_items()
            if name.lower() not in dropped
        ]
        status, reason = response.status_code, redact(response.reason)
        if isinstance(response, h11.InformationalResponse):
            headers.append((b"Connection", b"Upgrade"))
            await self._client.send(
                h11.InformationalResponse(status_code=status, reason=reason, headers=headers)
            )
            return
        redactor = body_filter(values, [v for n, v in response.headers if n == b"content-encoding"])
        await self._client.send(h11.Response(status_code=status, reason=reason, headers=headers))
        async for data in server.body():
            for clean in redactor.feed(data) if values else [data]:
                await (self._client.send_body(clean) if clean else asyncio.sleep(0))
        await self._client.send_body(redactor.end())
        await self._client.send(h11.EndOfMessage())

    def _hang_up(self) -> None:
        if server := self._server:
            self._server = None
            server.close()

    def _refusal(self, why: str) -> WorkcellError:
        host = self._tunnel.host
        is_open = self._access.allows_uploads(host)
        verdict = "has a credential or a proxy" if is_open else "is allowed only for downloads"
        return refusal(host, self._access, why, verdict)


async def _response(server: Peer) -> h11.Response | h11.InformationalResponse:
    """The final one, or a switch of protocols. h11's errors quote the server, so they end here."""
    with suppress(OSError, h11.RemoteProtocolError):
        while isinstance(event := await server.receive(), h11.InformationalResponse):
            if event.status_code == 101:
                return event
        if isinstance(event, h11.Response):
            return event
    raise _NoAnswerError


def _named_host(request: h11.Request, default: str) -> str | None:
    if (named := dict(request.headers).get(b"host")) is None:
        return default
    with suppress(ValueError):
        return canonical_host(urlsplit(f"//{named.decode()}").hostname or "")
    return None
