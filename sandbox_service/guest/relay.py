"""A program that a driver runs by exec, to join its standard streams to the guest's listener.

It must run where commands can't trace it or open its descriptors: in another container that shares
the sandbox's loopback, or with credentials that they can't get.
"""

import os
import select
import socket
import sys
import time
from contextlib import suppress

from .frames import MAX_PAYLOAD_BYTES
from .layout import RELAY_PORT

ADDRESS = ("127.0.0.1", RELAY_PORT)
# The relay's input starts with the key, and the guest answers the right one with this byte.
KEY_BYTES = 64
ADMITTED = b"+"
# The guest may still be starting, or a command may be flooding its port.
_ADMISSION_SECONDS = 30
_ATTEMPT_SECONDS = 5
_RETRY_SECONDS = 0.01


def main() -> None:
    """Ends when either side hangs up."""
    key = b""
    while len(key) < KEY_BYTES:
        key += os.read(0, KEY_BYTES - len(key)) or sys.exit("The relay was given no key.")
    with _connect(key) as connection, suppress(ConnectionError):
        targets = {0: connection.fileno(), connection.fileno(): 1}
        while True:
            for source in select.select(list(targets), [], [])[0]:
                if not (data := memoryview(os.read(source, MAX_PAYLOAD_BYTES))):
                    return
                while data:  # Blocking is safe, as the guest and the service both always read.
                    data = data[os.write(targets[source], data) :]


def _connect(key: bytes) -> socket.socket:
    deadline = time.monotonic() + _ADMISSION_SECONDS
    while time.monotonic() < deadline:
        connection = socket.socket()
        connection.settimeout(_ATTEMPT_SECONDS)
        with suppress(OSError):
            connection.connect(ADDRESS)
            connection.sendall(key)
            if connection.recv(len(ADMITTED)) == ADMITTED:
                connection.settimeout(None)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return connection
        connection.close()
        time.sleep(_RETRY_SECONDS)
    sys.exit("The guest did not admit the relay.")
