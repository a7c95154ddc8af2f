"""Runs first in a pod, with NET_ADMIN, and takes down every interface but the loopback."""

import fcntl
import os
import socket
import struct
from contextlib import suppress

SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1
RTM_DELLINK, NLM_F_REQUEST, NLM_F_ACK = 17, 1, 4
_IFREQ = struct.Struct("16sH22x")
_LINK_REQUEST = struct.Struct("IHH8x4xi8x")  # An nlmsghdr, and an ifinfomsg with only its index.
_ACK = struct.Struct("16xi")


def take_down(name: str) -> bool:
    """False under gVisor, whose interfaces are always up."""
    request = _IFREQ.pack(name.encode(), 0)
    with socket.socket() as control:
        with suppress(OSError):
            fcntl.ioctl(control, SIOCSIFFLAGS, request)
        return not _IFREQ.unpack(fcntl.ioctl(control, SIOCGIFFLAGS, request))[1] & IFF_UP


def delete(index: int) -> None:
    flags = NLM_F_REQUEST | NLM_F_ACK
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(_LINK_REQUEST.pack(_LINK_REQUEST.size, RTM_DELLINK, flags, index))
        if code := -_ACK.unpack_from(netlink.recv(4096))[0]:
            raise OSError(code, os.strerror(code))


if __name__ == "__main__":
    for index, name in socket.if_nameindex():
        if name != "lo" and not take_down(name):
            delete(index)
