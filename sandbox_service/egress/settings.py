"""The operator's say over the network."""

from ipaddress import ip_network
from pathlib import Path

from pydantic import PositiveInt, field_validator

from sandbox_service.egress.rules import host_patterns
from sandbox_service.egress.upstream import UpstreamProxies
from workcell.errors import InvalidArgumentError
from workcell.settings import Settings, read_environment


class EgressSettings(Settings):
    egress_hosts: list[str] = ["*"]  # noqa: RUF012 (pydantic copies defaults)
    egress_private_addresses: list[str] = []  # noqa: RUF012
    # Those that no interface shows, as behind NAT.
    egress_own_addresses: list[str] = []  # noqa: RUF012
    # The image sets it, since a container's interfaces are not its host's.
    egress_ask_engine: bool = False
    # Ignores HTTPS_PROXY and the like.
    egress_direct: bool = False
    sandbox_ca: Path | None = None
    # For a sandbox whose spec names no bandwidth, and the most that any gets.
    egress_bytes_per_second: PositiveInt = 50 * 1024 * 1024

    @field_validator("egress_hosts")
    @classmethod
    def _check_hosts(cls, texts: list[str]) -> list[str]:
        try:
            return list(host_patterns(texts))
        except InvalidArgumentError as error:
            raise ValueError(error.message.removesuffix(".")) from None

    @field_validator("egress_private_addresses", "egress_own_addresses")
    @classmethod
    def _check_addresses(cls, texts: list[str]) -> list[str]:
        return [str(ip_network(text)) for text in texts]

    def load_proxies(self) -> UpstreamProxies:
        return UpstreamProxies.from_environment({} if self.egress_direct else read_environment())
