"""A JVM heeds neither proxy variables nor files of PEM, so it gets options and a key store."""

import os
import struct

from .launch import find_program
from .layout import PROXY_PORT

OPTIONS = "JAVA_TOOL_OPTIONS"

_TRUST_STORE = "-Djavax.net.ssl.trustStore"
_DEFAULT_PASSWORD = "changeit"
# Maven's resolver ignores the JVM's proxy without these, from Maven 3.9 and 4.
_MAVEN = ["aether.connector.http", "aether.transport.apache"]
_JKS_MAGIC, _JKS_VERSION, _JKS_TRUSTED_ENTRY = 0xFEEDFEED, 2, 2
_JKS_TYPE = b"\0\5X.509"
_JKS_DIGEST_SALT = b"Mighty Aphrodite"
# What comes before a certificate's DER, and how many bytes of lengths lie between: JKS's type, and
# the identifier of PKCS #12's certificate bag.
_CERTIFICATE_MARKS = {_JKS_TYPE: 4, bytes.fromhex("060a2a864886f70d01091601"): 8}
_LONG_SEQUENCE = b"\x30\x82"


def proxy_variables(env: dict[str, str]) -> dict[str, str]:
    """The command's own options come later, and so win."""
    if env.get("https_proxy") != f"http://127.0.0.1:{PROXY_PORT}":
        return {}
    direct = []
    for entry in env.get("no_proxy", "").replace(",", " ").split():
        if not (entry := entry.strip("'\"").removeprefix("*").removeprefix(".")):
            direct.append("*")
        else:
            direct += [f"[{entry}]"] if entry.count(":") > 1 else [entry, f"*.{entry}"]
    options = [
        *(f"-D{scheme}.proxyHost=127.0.0.1" for scheme in ("http", "https")),
        *(f"-D{scheme}.proxyPort={PROXY_PORT}" for scheme in ("http", "https")),
        f"-Dhttp.nonProxyHosts={'|'.join(direct)}",
        *(f"-D{prefix}.useSystemProperties=true" for prefix in _MAVEN),
    ]
    return {OPTIONS: " ".join([*options, env.get(OPTIONS, "")]).strip()}


def own_trust_store(env: dict[str, str]) -> tuple[str | None, str]:
    """The path and the password that the command's options name."""
    import shlex

    try:
        named = dict(option.partition("=")[::2] for option in shlex.split(env.get(OPTIONS, "")))
    except ValueError:  # The JVM will say what is wrong.
        named = {}
    return named.get(_TRUST_STORE), named.get(f"{_TRUST_STORE}Password", _DEFAULT_PASSWORD)


def with_trust_store(env: dict[str, str], path: str) -> str:
    return f"{env.get(OPTIONS, '')} {_TRUST_STORE}={path}".strip()


def default_trust_stores(env: dict[str, str]) -> list[str]:
    program = find_program("java", env)
    homes = [env.get("JAVA_HOME"), program and os.path.realpath(program).removesuffix("/bin/java")]
    return [
        f"{home}/{folder}/security/{name}"
        for home in filter(None, homes)
        for folder in ("lib", "jre/lib")
        for name in ("jssecacerts", "cacerts")
    ]


def certificates(store: bytes) -> list[bytes]:
    """Those of a JKS file, or of a PKCS #12 file with no password, as JDKs have from 18 on."""
    found = []
    for mark, gap in _CERTIFICATE_MARKS.items():
        at = 0
        while (at := store.find(mark, at)) >= 0:
            at += len(mark) + gap
            if store.startswith(_LONG_SEQUENCE, at):
                start, at = at, at + 4 + int.from_bytes(store[at + 2 : at + 4])
                found.append(store[start:at])
    return found


def key_store(trusted: list[bytes], password: str) -> bytes:
    """In JKS, which every JVM reads whatever its default type."""
    import hashlib

    parts = [struct.pack("!III", _JKS_MAGIC, _JKS_VERSION, len(trusted))]
    for number, certificate in enumerate(trusted):
        alias, created = b"%d" % number, bytes(8)
        parts += [struct.pack("!IH", _JKS_TRUSTED_ENTRY, len(alias)), alias, created, _JKS_TYPE]
        parts += [len(certificate).to_bytes(4), certificate]
    body = b"".join(parts)
    return body + hashlib.sha1(password.encode("utf-16-be") + _JKS_DIGEST_SALT + body).digest()
