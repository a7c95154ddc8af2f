"""Checks the credentials that the egress gate adds to requests. No error here quotes a field,
since a secret may have been put in the wrong one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from workcell._common.channels import is_loopback
from workcell._server.hosts import canonical_host
from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as pb

MAX_CREDENTIALS = 32
MAX_VALUE_BYTES = 8192
MAX_ORIGIN_LENGTH = 300

_DEFAULT_PORTS = {"http": 80, "https": 443}
_ORIGIN = re.compile(r"(?:(https?)://)?(\[.*\]|[^:/]*|[^/]*:[^/]*:[^/]*)(?::([0-9]{1,5}))?/?")
_HEADER = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]{1,128}")
_VALUE = re.compile(r"[ -~]+")
# These route, frame or encode a message.
_RESERVED_HEADER = re.compile(
    r"host|connection|keep-alive|upgrade|te|trailer|expect|transfer-encoding|accept-encoding"
    r"|(content|proxy)-.*"
)


@dataclass(frozen=True)
class HostCredential:
    host: str  # canonical, and so fit for `allowed_hosts`
    port: int | None  # None is any
    allows_plain_http: bool
    header: str
    value: str = field(repr=False)

    def covers(self, host: str, port: int, *, is_tls: bool) -> bool:
        return (
            host == self.host and self.port in (None, port) and (is_tls or self.allows_plain_http)
        )


def parse_credentials(
    credentials: Sequence[pb.Credential], name: str = "credentials"
) -> tuple[HostCredential, ...]:
    """Raises InvalidArgumentError. `name` is the field's, for the message."""
    if len(credentials) > MAX_CREDENTIALS:
        raise _bad(f"{name} takes at most {MAX_CREDENTIALS} entries.")
    parsed: dict[tuple[str, int | None, str], HostCredential] = {}
    for index, credential in enumerate(credentials):
        one = _parse(credential, f"{name}[{index}]")
        if parsed.setdefault((one.host, one.port, one.header), one) is not one:
            raise _bad(f"{name}[{index}] has the host, port and header of an earlier entry.")
    return tuple(parsed.values())


def _parse(credential: pb.Credential, name: str) -> HostCredential:
    origin = credential.host.strip().lower()
    found = _ORIGIN.fullmatch(origin) if len(origin) <= MAX_ORIGIN_LENGTH else None
    host = canonical_host(found[2]) if found else None
    if not found or not host or not 0 < int(found[3] or 1) < 2**16:
        raise _bad(
            f"{name}.host takes one host, such as example.com, example.com:8443 or "
            "http://example.com, with no wildcard, user name or path."
        )
    scheme = found[1]
    port = int(found[3]) if found[3] else _DEFAULT_PORTS.get(scheme)
    header = credential.header.strip().lower() or "authorization"
    if not _HEADER.fullmatch(header) or _RESERVED_HEADER.fullmatch(header.replace("_", "-")):
        raise _bad(
            f"{name}.header takes a header's name, such as authorization or x-api-key, and not "
            "one that routes or frames the request, such as host or content-length."
        )
    value = credential.value.strip().removeprefix("\ufeff")  # as a file holds a token
    if len(value) > MAX_VALUE_BYTES or not _VALUE.fullmatch(value):
        raise _bad(
            f"{name}.value takes the header's whole value, such as `Bearer TOKEN`: one line of "
            f"1 to {MAX_VALUE_BYTES} printable ASCII characters."
        )
    # A port alone doesn't say that clear text is meant: example.com:8443 is likely to be https.
    is_plain = scheme == "http" if scheme else port == 80 or bool(port and is_loopback(host))
    return HostCredential(host, port, is_plain, header, value)


def _bad(message: str) -> InvalidArgumentError:
    return InvalidArgumentError("BAD_CREDENTIAL", message)
