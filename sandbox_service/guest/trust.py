"""Has a command trust the egress gate's and the operator's authorities, besides its own.

The root is read-only, so each variable that names a file of certificates is pointed at a copy that
has those too.
"""

import binascii
import hashlib
import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress

from . import java
from .layout import STATE, TOOLBOX

_FOLDER = f"{STATE}/trust"
_MAX_FILE_BYTES = 4 << 20
# Debian and Alpine, Red Hat, SUSE, others; and for an image with none, the toolbox image's.
_SYSTEM_BUNDLES = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    f"{TOOLBOX}/roots.pem",
]
# Each replaces a client's roots. Where one is unset, some clients would heed those after it.
_BUNDLE_VARIABLES: dict[str, Sequence[str]] = {
    "SSL_CERT_FILE": [],  # OpenSSL, Python, httpx, uv, Go and Ruby
    "CURL_CA_BUNDLE": ["SSL_CERT_FILE"],
    "REQUESTS_CA_BUNDLE": ["CURL_CA_BUNDLE", "SSL_CERT_FILE"],
    "PIP_CERT": ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"],
    "GIT_SSL_CAINFO": ["SSL_CERT_FILE"],
    "CARGO_HTTP_CAINFO": ["SSL_CERT_FILE"],
}
# Unset, these leave their clients with one of the others.
_OPTIONAL_VARIABLES = {"NPM_CONFIG_CAFILE", "AWS_CA_BUNDLE", "NIX_SSL_CERT_FILE"}
_PEM = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----([\sA-Za-z0-9+/=]+)-----END \1-----")


def variables(env: dict[str, str], folder: str, authorities: str) -> dict[str, str]:
    """What to change in `env`. Relative paths start at `folder`. May raise OSError."""

    def existing(*paths: str | None) -> list[str]:
        whole = (os.path.join(folder, path) for path in paths if path)
        return [path for path in whole if os.path.exists(path)][:1]

    digest = hashlib.sha256(authorities.encode()).hexdigest()

    def bundle(sources: list[str]) -> str:
        return _derived("pem", sources, digest, lambda: _bundle(sources, authorities))

    system = existing(*_SYSTEM_BUNDLES)
    optional = [name for name in env if name.upper() in _OPTIONAL_VARIABLES and env[name]]
    changed = {
        name: bundle(existing(env.get(name)) or system + existing(*map(env.get, fallbacks)))
        for name, fallbacks in (dict.fromkeys(optional, ()) | _BUNDLE_VARIABLES).items()
    }
    changed["NODE_EXTRA_CA_CERTS"] = bundle(existing(env.get("NODE_EXTRA_CA_CERTS")))
    # GNU Wget heeds no variable for it.
    settings, line = existing(env.get("SYSTEM_WGETRC"), "/etc/wgetrc"), changed["SSL_CERT_FILE"]
    changed["SYSTEM_WGETRC"] = _derived(
        "wgetrc", settings, line, lambda: f"ca_certificate = {line}\n".encode() + _read(settings)
    )

    # Nor does apt.
    apt = existing(env.get("APT_CONFIG"))
    changed["APT_CONFIG"] = _derived(
        "conf", apt, line, lambda: f'Acquire::https::CAInfo "{line}";\n'.encode() + _read(apt)
    )

    own_store, password = java.own_trust_store(env)
    store = existing(own_store) or existing(*java.default_trust_stores(env))
    if not (own_store and store) or java.certificates(_read(store)):  # or else it is encrypted

        def key_store() -> bytes:
            roots = java.certificates(_read(store)) or _certificates(_read(system))
            return java.key_store([*roots, *_certificates(authorities.encode())], password)

        path = _derived("jks", store + system, digest + password, key_store)
        changed[java.OPTIONS] = java.with_trust_store(env, path)
    return changed


def _bundle(sources: list[str], authorities: str) -> bytes:
    blocks = [found[0] for found in _PEM.finditer(_read(sources))]
    return b"\n".join([*blocks, authorities.encode()])


def _certificates(text: bytes) -> list[bytes]:
    found = []
    for kind, encoded in _PEM.findall(text):
        with suppress(binascii.Error):
            found += [binascii.a2b_base64(encoded)] * (kind == b"CERTIFICATE")
    return found


def _read(paths: list[str]) -> bytes:
    """A folder stands for its files. A command chooses the paths, and must not block the guest."""
    content = bytearray()
    for path in paths:
        with suppress(OSError):
            names = sorted(os.listdir(path)) if os.path.isdir(path) else None
            for file in [f"{path}/{name}" for name in names] if names else [path]:
                with suppress(OSError):
                    content += _read_file(file, _MAX_FILE_BYTES - len(content))
    return bytes(content)


def _read_file(path: str, most_bytes: int) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        info = os.fstat(fd)
        # Files in /proc have no size, so nothing of the guest's own memory is read.
        return os.read(fd, min(info.st_size, most_bytes)) if stat.S_ISREG(info.st_mode) else b""
    finally:
        os.close(fd)


def _derived(suffix: str, sources: list[str], salt: str, content: Callable[[], bytes]) -> str:
    """The path of a file that is made again only when a source changes."""
    states = [(path, (info := os.stat(path)).st_ino, info.st_ctime_ns) for path in sources]
    path = f"{_FOLDER}/{hashlib.sha256(ascii((states, salt)).encode()).hexdigest()[:16]}.{suffix}"
    if not os.path.exists(path):
        os.makedirs(_FOLDER, exist_ok=True)
        draft = f"{path}.{os.urandom(8).hex()}"
        with open(draft, "xb") as file:
            file.write(content())
        os.rename(draft, path)
    return path
