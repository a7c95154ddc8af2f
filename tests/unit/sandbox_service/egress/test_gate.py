"""Which addresses a name may be reached at. The name server is a fake, and nothing connects."""

import asyncio
import socket
from ipaddress import ip_network
from types import SimpleNamespace

import psutil
import pytest

from sandbox_service.egress.gate import Gate
from sandbox_service.egress.settings import EgressSettings
from workcell.errors import WorkcellError


async def resolve(gate, host, access):
    return (await gate.router.route(host, 443, access, is_tunnel=True)).targets


@pytest.fixture
def gate():
    return Gate(EgressSettings(egress_private_addresses=["127.0.0.1"]), bytes(32))


async def test_look_ups_are_shared_within_a_sandbox_and_hide_private_names(gate, monkeypatch):
    asked = []
    known = {"mirror.test": "127.0.0.1", "private.test": "10.0.0.1"}

    def name_server(host, *_):
        asked.append(host)
        if host not in known:
            raise socket.gaierror(
                socket.EAI_AGAIN if host == "slow.test" else socket.EAI_NONAME, ""
            )
        return [(0, 0, 0, "", (known[host], 0))]

    async def failure(host):
        with pytest.raises(WorkcellError) as raised:
            await resolve(gate, host, access)
        return raised.value.message.replace(host, "")

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    access, other = gate.access(["*"]), gate.access(["*"])
    await asyncio.gather(*(resolve(gate, "mirror.test", each) for each in [access, other] * 50))
    assert await resolve(gate, "mirror.test", access) == ["127.0.0.1"]
    assert asked == ["mirror.test"] * 2
    assert await failure("private.test") == await failure("missing.test")
    assert "name server did not answer" in await failure("slow.test")
    known["slow.test"] = "127.0.0.1"
    assert await resolve(gate, "slow.test", access) == ["127.0.0.1"]


async def test_the_machines_addresses_come_from_its_interfaces_and_the_operator(monkeypatch):
    """The router only judges: it makes no connection."""
    interfaces = {
        "eth0": [
            SimpleNamespace(family=socket.AF_INET, address="93.184.0.1"),
            SimpleNamespace(family=socket.AF_INET6, address="fe80::1%eth0"),
            SimpleNamespace(family=psutil.AF_LINK, address="02:00:00:00:00:01"),
        ]
    }
    found = [(0, 0, 0, "", (f"93.184.0.{last}", 0)) for last in (1, 2, 3)]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
    gate = Gate(EgressSettings(egress_own_addresses=["93.184.0.2"]), bytes(32))
    assert await resolve(gate, "three.test", gate.access(["*"])) == ["93.184.0.3"]


async def test_a_service_in_a_container_refuses_its_hosts_addresses_too(monkeypatch):
    async def of_host():
        return [ip_network("93.184.0.1")]

    found = [(0, 0, 0, "", (f"93.184.0.{last}", 0)) for last in (1, 2)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
    gate = Gate(EgressSettings(), bytes(32), of_host)
    assert await resolve(gate, "two.test", gate.access(["*"])) == ["93.184.0.2"]
