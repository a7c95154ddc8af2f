"""What `workcell doctor` tries of the network: the proxy, the private authority and a URL."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlsplit

from cryptography import x509

from sandbox_service.egress.dialing import DialError, NoServerError, ProxyRefusalError, Route, dial
from sandbox_service.egress.gate import client_context, read_authorities
from sandbox_service.egress.settings import EgressSettings
from workcell._client.commands import Completed
from workcell._client.launcher import private_services
from workcell._common.network_advice import network_causes
from workcell._server.hosts import canonical_host
from workcell.errors import ConfigurationError

Check = Callable[[], Awaitable[str]]

URL_SECONDS = 60
# It exists nowhere, so asking for it tries only the proxy and its password.
_NO_HOST = "workcell-doctor.invalid"
_HINT = "try a download with --url"
_COMMAND_NOT_FOUND = 127
_CURL = (
    *("curl", "--silent", "--show-error", "--head", "--globoff", "--noproxy", ""),
    *("--max-time", str(URL_SECONDS), "--output", "/dev/null", "--write-out", "%{http_code}"),
)


def network_checks(urls: list[str]) -> list[tuple[str, Check]]:
    """Only for what is set up, as no network is needed by default."""
    has_proxy, has_authority = True, False
    with suppress(ConfigurationError):  # The proxy's check reports it.
        settings = EgressSettings.load()
        has_authority = bool(settings.sandbox_ca)
        has_proxy = bool(settings.load_proxies().all)
    checks: list[tuple[str, Check]] = [("proxy", _proxy)] if has_proxy else []
    checks += [("authority", _authority)] if has_authority else []
    return checks + [("network", partial(_url, url)) for url in urls]


async def _proxy() -> str:
    settings = EgressSettings.load()
    proxies = settings.load_proxies()
    roots = read_authorities(settings.sandbox_ca) if settings.sandbox_ca else ""
    trust = await asyncio.to_thread(client_context, roots)
    for proxy in proxies.all:
        try:
            _, writer = await dial(Route([_NO_HOST], proxy), _NO_HOST, 443, trust, tls=False)
            writer.transport.abort()
        except (NoServerError, ProxyRefusalError):
            continue
        except DialError as error:
            raise ConfigurationError(f"At {proxy.host}:{proxy.port}, {error}.") from None
    if not proxies.for_tunnels:
        raise ConfigurationError("Only HTTP_PROXY is set, and https needs HTTPS_PROXY. Set both.")
    return f"{proxies.for_tunnels.host}:{proxies.for_tunnels.port} answers; {_HINT}"


async def _authority() -> str:
    path = EgressSettings.load().sandbox_ca
    assert path
    text = read_authorities(path)
    try:
        certificates = x509.load_pem_x509_certificates(text.encode())
    except ValueError:  # OpenSSL has accepted them, and is less strict.
        certificates = []
    if certificates and all(c.not_valid_after_utc < datetime.now(UTC) for c in certificates):
        raise ConfigurationError(f"WORKCELL_SANDBOX_CA: all in {path} has expired. Get a new one.")
    done = await _in_sandbox('cat "$SSL_CERT_FILE"', _NO_HOST)
    if text.encode() not in done.stdout:
        raise ConfigurationError(
            "A command is not given WORKCELL_SANDBOX_CA. Check that the image has `cat`."
        )
    return f"commands trust the certificates in {path}; {_HINT}"


async def _url(url: str) -> str:
    """With a real client in a sandbox, which needs the gate, the proxy and the authority."""
    host = None
    with suppress(ValueError):
        parts = urlsplit(url)
        host = canonical_host(parts.hostname or "") if parts.scheme in ("http", "https") else None
    if not host:
        raise ConfigurationError("--url takes a URL such as https://mirror.example.com/simple/.")
    done = await _in_sandbox([*_CURL, "--url", url], host)
    status, said = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    if done.exit.code == _COMMAND_NOT_FOUND:
        raise ConfigurationError("--url needs curl in the sandbox's image.")
    if causes := network_causes(done.exit, said):
        raise ConfigurationError(" ".join(causes))
    if done.exit.code:
        raise ConfigurationError(f"A sandbox can't reach {host}: {' '.join(said.split())}")
    if status in ("502", "503", "504"):
        raise ConfigurationError(f"{host}, or a proxy before it, answers {status}. Check NO_PROXY.")
    return f"a sandbox reached {host}, and got status {status}"


async def _in_sandbox(command: str | list[str], host: str) -> Completed:
    async with private_services(agent=False) as services, services.sandbox_client() as client:
        return await client.run(command, allowed_hosts=[host])
