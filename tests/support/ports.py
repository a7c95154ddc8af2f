"""Ports for servers that can't be told to choose their own."""

import random
import socket
from contextlib import suppress

# Below the range from which Linux serves port 0 and outgoing connections, either of which could
# take the port before its server binds it, or while a test has that server down.
PORTS = range(20_000, 30_000)
_untried = iter(random.SystemRandom().sample(PORTS, len(PORTS)))


def free_port():
    """No process is given the same one twice."""
    for port in _untried:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("No port is left.")
