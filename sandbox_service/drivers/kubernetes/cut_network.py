"""Runs first in a pod, with NET_ADMIN, and takes down every interface but the loopback."""

import fcntl
import socket
import struct

SIOCSIFFLAGS = 0x8914

if __name__ == "__main__":
    with socket.socket() as control:
        for _, name in socket.if_nameindex():
            if name != "lo":
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", name.encode(), 0))
