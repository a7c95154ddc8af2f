"""Serves a `Gateway` over gRPC, with health, reflection and TLS."""

import asyncio
import ctypes
import gc
import resource
import sys
import traceback
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from workcell._common import channels
from workcell._server.gateway import PEER, Gateway, RawRequest
from workcell._server.health import HealthServicer
from workcell._server.keepalive import Sender, ping_options
from workcell.errors import ConfigurationError, WorkcellError, to_status
from workcell.settings import Settings

MAX_REQUEST_BYTES = 32 * 1024 * 1024
STOP_GRACE_SECONDS = 0.2
# For a new connection to say what it wants. Until then it has shown no token.
HEADER_SECONDS = 20
OPEN_FILES = 65_536
# A call takes the interpreter's lock back dozens of times, and beside a busy thread it waits this
# long for it each time. The default is 5 ms.
THREAD_SWITCH_SECONDS = 0.0001
# At the default of 700, the collector takes a tenth of the time of a service with many streams.
ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000
KEPT_FREE_BYTES = 4 * MAX_REQUEST_BYTES

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

_SERVER_OPTIONS = [
    # By default gRPC shares a port that is in use, and two services then split the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", channels.KEEPALIVE_MS // 2),
    ("grpc.server_handshake_timeout_ms", HEADER_SECONDS * 1000),
]


async def _read(context: Any, upload: Sender | None) -> bytes | None:
    """gRPC's own iterator is a generator, and one that is left unfinished costs a task to close."""
    if isinstance(data := await context.read(), bytes):
        return data
    if upload:
        await upload.confirm_caller()
    return None


@asynccontextmanager
async def _announcing_refusal(sender: Sender) -> AsyncIterator[None]:
    try:
        yield
    except WorkcellError as error:
        await sender.announce(error)
        raise


def _handler(method: MethodDescriptor, gateway: Gateway, keepalive_seconds: float) -> Any:
    """On the wire a lone request is a stream of one, which gRPC doesn't read until it is asked."""
    reply_type = GetMessageClass(method.output_type)
    is_upload = method.client_streaming and not method.server_streaming

    async def respond(_messages: object, context: Any) -> Any:
        headers = dict(context.invocation_metadata()) | {PEER: unquote(context.peer())}
        beats = method.server_streaming and headers.get(channels.HEARTBEATS_HEADER) == "true"
        heartbeat = reply_type() if beats else None
        try:
            async with (
                aclosing(Sender(context, keepalive_seconds, heartbeat)) as sender,
                _announcing_refusal(sender) if method.client_streaming else nullcontext(),
            ):
                request = RawRequest(partial(_read, context, sender if is_upload else None))
                if not is_upload:  # whose headers must wait for its end
                    sender.keep_alive()
                if not method.server_streaming:
                    return await gateway.call(method.name, request, headers)
                async with aclosing(gateway.stream(method.name, request, headers)) as replies:
                    async for reply in replies:
                        try:
                            await sender.write(reply)
                        except grpc.aio.BaseError:  # the caller hung up
                            break
        except WorkcellError as error:
            # Its frames are in cycles, and would keep a refused request until the next collection.
            traceback.clear_frames(error.__traceback__)
            await context.abort_with_status(to_status(error))
        return None

    replies = "stream" if method.server_streaming else "unary"
    return getattr(grpc, f"stream_{replies}_rpc_method_handler")(
        respond, response_serializer=reply_type.SerializeToString
    )


def _bind(server: grpc.aio.Server, address: str, settings: Settings, plaintext: bool) -> int:
    channels.check_tls_files(settings)
    if settings.tls_client_ca and not settings.tls_cert:
        raise ConfigurationError(
            "Callers' certificates can be checked only over TLS. Set WORKCELL_TLS_CERT and "
            "WORKCELL_TLS_KEY too."
        )
    certificate, key = channels.read_pem(settings.tls_cert), channels.read_pem(settings.tls_key)
    try:
        if certificate and key:
            client_ca = channels.read_pem(settings.tls_client_ca)
            credentials = grpc.ssl_server_credentials(
                [(key, certificate)], client_ca, require_client_auth=client_ca is not None
            )
            return server.add_secure_port(address, credentials)
        if plaintext or channels.is_local(address):
            return server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigurationError(
            f"Can't listen on {address}: the port is in use, or the address is not this machine's "
            "HOST:PORT. Choose another with --listen."
        ) from None
    raise ConfigurationError(
        f"{address} is not a loopback address, so it needs TLS. Set WORKCELL_TLS_CERT and "
        "WORKCELL_TLS_KEY, or pass --plaintext on a network that you trust."
    )


@asynccontextmanager
async def serving(
    gateway: Gateway, address: str, settings: Settings, *, plaintext: bool = False
) -> AsyncIterator[str]:
    """Serves for the length of the block, and gives the address with its real port."""
    names = [service.full_name for service in gateway.services]
    _allow_many_connections()
    _reuse_large_buffers()
    sys.setswitchinterval(THREAD_SWITCH_SECONDS)
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    gc.freeze()  # or each full collection stops all calls while it walks the imported modules
    seconds = settings.grpc_keepalive_seconds
    handlers = [
        grpc.method_handlers_generic_handler(
            service.full_name, {m.name: _handler(m, gateway, seconds) for m in service.methods}
        )
        for service in gateway.services
    ]
    server = grpc.aio.server(
        handlers=handlers,
        options=[*_SERVER_OPTIONS, *ping_options(seconds)],
    )
    status = HealthServicer(names, gateway.health)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    port = _bind(server, address, settings, plaintext)
    await status.refresh()
    await server.start()
    refreshing = asyncio.create_task(status.keep_fresh())
    try:
        yield address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"
    finally:
        refreshing.cancel()
        await status.enter_graceful_shutdown()
        await server.stop(STOP_GRACE_SECONDS)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is a few busy sandboxes' or tasks' worth."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses more than its own ceiling
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard)), hard))


def _reuse_large_buffers() -> None:
    """gRPC copies each request twice on the event loop, and fresh pages make that far slower.

    By default glibc gives so much freed memory back to the system after each large request.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, MAX_REQUEST_BYTES)
        mallopt(_M_TRIM_THRESHOLD, KEPT_FREE_BYTES)
