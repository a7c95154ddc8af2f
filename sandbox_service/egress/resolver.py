"""Looks names up for one sandbox. With answers shared, it could time what others had asked."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address, ip_network

import psutil

from sandbox_service.egress.rules import Address, Network

RESOLVE_SECONDS = 15
KEEP_SECONDS = 30
MAX_LOOKUPS = 8  # of one sandbox at once, so that its slow names hold up no other's
MAX_THREADS = 128

# uvloop's own getaddrinfo has two threads for the whole process.
_threads = ThreadPoolExecutor(MAX_THREADS, "resolver")


class Resolver:
    def __init__(self) -> None:
        self._answers: dict[str, asyncio.Task[list[Address] | None]] = {}
        self._slots = asyncio.Semaphore(MAX_LOOKUPS)

    async def addresses(self, host: str) -> list[Address] | None:
        """Empty if there is no such name, and None if the name server didn't say."""
        if host not in self._answers:
            self._answers[host] = asyncio.create_task(self._look_up(host))
        return await asyncio.shield(self._answers[host])

    async def _look_up(self, host: str) -> list[Address] | None:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(RESOLVE_SECONDS), self._slots:
                found = await loop.run_in_executor(
                    _threads, socket.getaddrinfo, host, None, socket.AF_UNSPEC, socket.SOCK_STREAM
                )
        except OSError as error:
            del self._answers[host]
            is_final = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
            return [] if is_final else None
        loop.call_later(KEEP_SECONDS, self._answers.pop, host)
        return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


def interface_networks() -> list[Network]:
    """Each address that this machine has now, as a network of one. It may block."""
    return [
        ip_network(entry.address.partition("%")[0])
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
