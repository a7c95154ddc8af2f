"""The authorities that the gate believes about a server: the public ones, and the operator's."""

import re
import ssl
from pathlib import Path

import httpx

from workcell.errors import ConfigurationError

MAX_FILE_BYTES = 1024 * 1024

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\s\w+/=]+-----END CERTIFICATE-----")


def read_authorities(path: Path) -> str:
    """Only the certificates, since sandboxes get this text, and the file may hold a key too."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(f"Can't read WORKCELL_SANDBOX_CA: {error}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigurationError(f"WORKCELL_SANDBOX_CA: {path} is over {MAX_FILE_BYTES >> 20} MiB.")
    text = "".join(
        f"{line.strip()}\n"
        for certificate in _CERTIFICATE.findall(content)
        for line in certificate.decode().splitlines()
        if line.strip()
    )
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise ConfigurationError(
            f"WORKCELL_SANDBOX_CA: {path} must hold valid certificates in PEM, each from a line "
            "BEGIN CERTIFICATE to a line END CERTIFICATE."
        ) from None
    return text


def client_context(authorities: str) -> ssl.SSLContext:
    """It blocks, to read the public roots from disk. SSL_CERT_FILE replaces those."""
    context = httpx.create_ssl_context()
    if authorities:
        context.load_verify_locations(cadata=authorities)
    return context
