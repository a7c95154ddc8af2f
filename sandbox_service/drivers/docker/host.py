"""The addresses of the engine's host, which a service in a container can't see for itself."""

import asyncio
import re
import time
from ipaddress import IPv6Network, ip_network

from docker.errors import APIError

from sandbox_service.drivers.docker.deriving import USER_ID
from sandbox_service.drivers.docker.engine import Engine, explain
from sandbox_service.drivers.docker.toolbox import Toolbox
from sandbox_service.egress.rules import Network
from workcell.errors import FailedPreconditionError

KEEP_SECONDS = 300
READ_SECONDS = 30

_LOCAL_IPV4 = re.compile(r"-- ([\d.]+)\n(?: +/.*\n)*? +/32 host LOCAL")
_LOCAL_IPV6 = re.compile(r"^[0-9a-f]{32}(?= )", re.MULTILINE)


class Host:
    def __init__(self, engine: Engine, toolbox: Toolbox) -> None:
        self._engine = engine
        self._toolbox = toolbox
        self._lock = asyncio.Lock()
        self._networks: list[Network] = []
        self._expires = 0.0

    async def networks(self) -> list[Network]:
        """Each address, as a network of one. If they can't be read, it raises."""
        async with self._lock:
            if time.monotonic() >= self._expires:
                self._networks = await self._read()
                self._expires = time.monotonic() + KEEP_SECONDS
        return self._networks

    async def _read(self) -> list[Network]:
        try:
            tables = await self._engine.output_of(
                (await self._toolbox.volume()).image_id,
                READ_SECONDS,
                {"network_mode": "host", "userns_mode": "host"},
                entrypoint=["cat"],
                command=["/proc/net/fib_trie", "/proc/net/if_inet6"],
                user=f"{USER_ID}:{USER_ID}",
            )
        except APIError as error:
            raise _unknown(explain(error)) from None
        if not (found := [ip_network(text) for text in _LOCAL_IPV4.findall(tables)]):
            raise _unknown("its kernel lists none")
        return found + [IPv6Network(int(digits, 16)) for digits in _LOCAL_IPV6.findall(tables)]


def _unknown(cause: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        "HOST_UNREACHABLE",
        f"The addresses of Docker's host can't be read, so no public one is reached: {cause}. List "
        "them in WORKCELL_EGRESS_OWN_ADDRESSES, and set WORKCELL_EGRESS_ASK_ENGINE=false.",
    )
