"""The rules as pure functions: nothing here connects or looks anything up."""

from ipaddress import IPv6Address, ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_service.egress.rules import host_patterns, is_reachable, matches
from sandbox_service.egress.settings import EgressSettings
from workcell._server.hosts import canonical_host
from workcell.errors import ConfigurationError, InvalidArgumentError

NOT_PUBLIC = """0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.255.254
168.63.129.16 169.254.169.254 172.16.0.1 172.31.255.255 192.0.0.192 192.168.1.1 198.18.0.1
224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 ::ffff:0:10.0.0.1
64:ff9b::169.254.169.254 64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1:: fc00::1 fd00:ec2::254
fe80::1 fec0::1 ff02::1"""
PUBLIC = (
    "1.1.1.1 100.128.0.1 172.32.0.1 223.255.255.255 2606:4700::1 ::ffff:1.1.1.1 64:ff9b::1.1.1.1"
)


def test_only_public_addresses_are_reachable():
    addresses = [*NOT_PUBLIC.split(), *PUBLIC.split()]
    assert [text for text in addresses if is_reachable(ip_address(text))] == PUBLIC.split()


@given(st.ip_addresses(v=4))
def test_an_ipv4_address_gains_nothing_from_an_ipv6_disguise(address):
    for prefix in ("::ffff:", "64:ff9b::"):
        assert is_reachable(IPv6Address(f"{prefix}{address}")) == is_reachable(address)
    assert not is_reachable(IPv6Address(f"::{address}"))
    assert not is_reachable(IPv6Address(b"\x20\x02" + address.packed + bytes(10)))


@given(st.ip_addresses())
def test_nothing_that_python_knows_as_private_is_reachable(address):
    assert not (is_reachable(address) and (address.is_private or address.is_multicast))


def test_the_operator_opens_just_the_networks_listed():
    listed = [ip_network("10.1.2.0/24"), ip_network("fd00::1")]
    texts = ["10.1.2.3", "::ffff:10.1.2.3", "fd00::1", "10.1.3.1", "fd00::2", "127.0.0.1"]
    assert [text for text in texts if is_reachable(ip_address(text), listed)] == texts[:3]


def test_the_machines_own_public_address_is_refused_like_a_private_one():
    own = [ip_network("93.184.0.1"), ip_network("2606:4700::7")]
    refused = ["93.184.0.1", "::ffff:93.184.0.1", "64:ff9b::93.184.0.1", "2606:4700::7"]
    others = ["93.184.0.2", "2606:4700::8"]
    assert [text for text in refused + others if is_reachable(ip_address(text), [], own)] == others
    assert all(is_reachable(ip_address(text), listed=own, own=own) for text in refused)


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        ("Example.COM.", "example.com EXAMPLE.com.", "a.example.com example.com.test xexample.com"),
        ("*.example.com", "a.example.com a.b.example.com", "example.com badexample.com"),
        ("bücher.example", "xn--bcher-kva.example BÜCHER.example", "bucher.example"),
        ("[2001:DB8:0::1]", "2001:db8::1", "2001:db8::2"),
        (" 192.0.2.1 ", "192.0.2.1", "192.0.2.10 192.0.2.1.example.com"),
        ("*", "example.com 192.0.2.1", ""),
    ],
)
def test_patterns(pattern, allowed, refused):
    patterns = host_patterns([pattern])
    hosts = [*allowed.split(), *refused.split()]
    assert [host for host in hosts if matches(patterns, canonical_host(host))] == allowed.split()


BAD_PATTERNS = """https://example.com example.com:443 example.com/x a@example.com *example.com
a.*.com *. *.* .example.com a..b 10.0.0.0/8 *.0.0.1 *.1.2.3.4 127.1 2130706433 0x7f.1 0177.0.0.1
fe80::1%eth0"""


@pytest.mark.parametrize("pattern", [*BAD_PATTERNS.split(), "", "a b", "a\0b", "a" * 300])
def test_a_bad_pattern_is_refused_with_the_forms_that_work(pattern):
    with pytest.raises(InvalidArgumentError, match=r"\*\.example\.com"):
        host_patterns([pattern])


@given(st.text() | st.text("aA1.-:[]x%\r\n。①", max_size=12))
def test_a_canonical_host_is_stable_and_safe_in_a_status_line(text):
    if host := canonical_host(text):
        assert canonical_host(host) == host
        assert set(host) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-.:")


@pytest.mark.parametrize("name", ["WORKCELL_EGRESS_HOSTS", "WORKCELL_EGRESS_PRIVATE_ADDRESSES"])
def test_a_bad_setting_is_named(name, monkeypatch):
    monkeypatch.setenv(name, "10.0.0.1, http://mirror")
    with pytest.raises(ConfigurationError, match=f"{name}.*http://mirror"):
        EgressSettings.load()
