"""The operator's HTTP proxies, from the usual variables, and which one a connection takes."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Self
from urllib.parse import unquote, urlsplit

from workcell._server.hosts import canonical_host, is_name, no_proxy_covers
from workcell.errors import ConfigurationError

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class UpstreamProxy:
    variable: str
    """Messages name this, since the proxy's address is not for a sandbox to know."""
    host: str
    port: int
    is_tls: bool
    authorization: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    url: str = field(repr=False)

    @classmethod
    def parse(cls, variable: str, text: str) -> Self:
        """No error quotes the text, which may hold a password."""
        with suppress(ValueError):
            url = urlsplit(text if "://" in text else f"http://{text}")
            host = canonical_host(url.hostname or "")
            has_more = url.path.strip("/") or url.query or url.fragment
            if host and url.scheme in _DEFAULT_PORTS and not has_more:
                port, is_tls = url.port or _DEFAULT_PORTS[url.scheme], url.scheme == "https"
                if not (url.username or url.password):
                    return cls(variable, host, port, is_tls, "", (), url.geturl())
                user, password = unquote(url.username or ""), unquote(url.password or "")
                token = base64.b64encode(f"{user}:{password}".encode()).decode()
                secrets = token, password or user, url.password or url.username or ""
                return cls(variable, host, port, is_tls, f"Basic {token}", secrets, url.geturl())
        raise ConfigurationError(
            f"{variable} must be an http or https URL such as http://USER:PASSWORD@HOST:PORT, with "
            "special characters of the password percent-encoded. For sandboxes to use no proxy, "
            "set WORKCELL_EGRESS_DIRECT=true."
        )

    def rejection(self) -> str:
        """Why it answered 407."""
        if self.authorization:
            return f"the proxy does not accept the user and password in {self.variable}"
        return f"the proxy wants a user and password, as USER:PASSWORD@ in {self.variable}"


@dataclass(frozen=True)
class UpstreamProxies:
    for_tunnels: UpstreamProxy | None = None
    for_plain_http: UpstreamProxy | None = None
    no_proxy: tuple[str, ...] = ()

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        def given(name: str) -> tuple[str, str]:
            """As in curl, the lower-case one wins."""
            name = name if environment.get(name, "").strip() else name.upper()
            return name, environment.get(name, "").strip()

        def proxy(name: str) -> UpstreamProxy | None:
            variable, text = given(name)
            # That one is often a SOCKS proxy, meant for other programs.
            if not text and not given("all_proxy")[1].lower().startswith("socks"):
                variable, text = given("all_proxy")
            return UpstreamProxy.parse(variable, text) if text else None

        exceptions = given("no_proxy")[1].replace(",", " ").split()
        return cls(proxy("https_proxy"), proxy("http_proxy"), tuple(exceptions))

    @property
    def all(self) -> list[UpstreamProxy]:
        return [proxy for proxy in (self.for_tunnels, self.for_plain_http) if proxy]

    @property
    def secrets(self) -> list[str]:
        return [secret for proxy in self.all for secret in proxy.secrets]

    def for_container(self) -> dict[str, str]:
        """As variables, but for a proxy on this machine's loopback, which no container reaches."""
        named = {"https_proxy": self.for_tunnels, "http_proxy": self.for_plain_http}
        given = {name: p.url for name, p in named.items() if p and not _is_loopback(p.host)}
        if given and self.no_proxy:
            given["no_proxy"] = ",".join(self.no_proxy)
        return given | {name.upper(): value for name, value in given.items()}

    def choose(self, host: str, port: int, *, is_tunnel: bool) -> UpstreamProxy | None:
        proxy = self.for_tunnels if is_tunnel else self.for_plain_http
        is_direct = any(no_proxy_covers(entry, host, port) for entry in self.no_proxy)
        return None if is_direct else proxy


def _is_loopback(host: str) -> bool:
    return host == "localhost" if is_name(host) else ip_address(host).is_loopback
