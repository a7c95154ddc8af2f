"""Addresses and connections, for both ends."""

import ipaddress
import ssl
from pathlib import Path

import grpc

from workcell.errors import ConfigurationError
from workcell.settings import Settings

DEFAULT_AGENT_ADDRESS = "127.0.0.1:50051"
DEFAULT_SANDBOX_ADDRESS = "127.0.0.1:50052"
CHUNK_BYTES = 512 * 1024
KEEPALIVE_MS = 20_000
HEARTBEATS_HEADER = "workcell-heartbeats"

_CHANNEL_OPTIONS = [
    # gRPC's own back-off grows to two minutes, long after a restarted service is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Pings notice a peer that vanished under a quiet stream.
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_local(address: str) -> bool:
    return address.startswith("unix:") or is_loopback(address.rpartition(":")[0].strip("[]"))


def read_pem(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise ConfigurationError(f"Can't read a WORKCELL_TLS_* file: {error}") from None


def check_tls_files(settings: Settings, prefix: str = "WORKCELL_TLS") -> None:
    """gRPC would take half a pair for none, and report a bad file as a failed connection."""
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise ConfigurationError(f"Set both {prefix}_CERT and {prefix}_KEY, or neither.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if path := settings.tls_cert:
            context.load_cert_chain(path, settings.tls_key, password="")
        for path in filter(None, (settings.tls_ca, settings.tls_client_ca)):
            context.load_verify_locations(path)
    except OSError as error:
        raise ConfigurationError(
            f"Can't use {path} for TLS: {error}. {prefix}_* name PEM files, and the key is the "
            "certificate's own, with no password."
        ) from None


def channel_credentials(settings: Settings) -> grpc.ChannelCredentials:
    """It reads files, so a service calls it only as it starts."""
    check_tls_files(settings)
    return grpc.ssl_channel_credentials(
        read_pem(settings.tls_ca), read_pem(settings.tls_key), read_pem(settings.tls_cert)
    )


def open_channel(
    address: str,
    settings: Settings,
    *,
    plaintext: bool = False,
    credentials: grpc.ChannelCredentials | None = None,
) -> grpc.aio.Channel:
    """Uses TLS if a CA is set or the address is another machine's, unless told `plaintext`."""
    if plaintext or (is_local(address) and not settings.tls_ca):
        return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
    name = settings.tls_server_name
    options = [*_CHANNEL_OPTIONS, *([("grpc.ssl_target_name_override", name)] if name else [])]
    return grpc.aio.secure_channel(address, credentials or channel_credentials(settings), options)
