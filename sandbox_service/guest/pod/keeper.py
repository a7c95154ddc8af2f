"""The first process of the keeper's container, which decides how long the pod lasts.

A pod's volume goes with its last container. So the keeper outlives the guest for as long as the
files are wanted, and then exits, whereupon the cluster removes the pod.
"""

import os
import signal
import socket
import sys
import time
from contextlib import suppress

from ..layout import EXPIRED_MARK
from ..lifeline import ADDRESS
from .paths import ENDED_MARK, RESTORED_MARK, TREE

_GUEST_START_SECONDS = 120
# Enough for a service that is there to notice the guest's end.
_LEAST_HOLD_SECONDS = 120
_END_SECONDS = 10
_POLL_SECONDS = 0.005


def main() -> None:
    """Its argument is how long a paused sandbox is kept."""
    paused_seconds, is_asked_to_end = float(sys.argv[1]), False
    # A resumed sandbox's only copy is here before any service has told the guest its terms.
    seconds = paused_seconds if os.path.exists(RESTORED_MARK) else 0.0
    with socket.create_server(ADDRESS) as listener:
        listener.settimeout(_GUEST_START_SECONDS)
        lifeline, _ = listener.accept()

    def end_guest(*_: object) -> None:
        nonlocal is_asked_to_end
        is_asked_to_end = True
        with suppress(OSError):
            lifeline.shutdown(socket.SHUT_WR)

    signal.signal(signal.SIGTERM, end_guest)  # From `end`, or from a node that is being drained.
    with suppress(ConnectionError), lifeline.makefile("rb") as reports:
        for keeps_files, wanted in map(bytes.split, reports):
            seconds = max(float(wanted), paused_seconds * int(keeps_files))
    ended = time.monotonic()
    with suppress(OSError):
        os.mkdir(ENDED_MARK)
    if is_asked_to_end or not has_expired():
        time.sleep(max(seconds, _LEAST_HOLD_SECONDS))
    if is_asked_to_end:  # A service has begun to save the files, and may need several tries.
        time.sleep(max(0, ended + paused_seconds - time.monotonic()))


def end() -> None:
    """Run by exec. It kills the guest and every command, and waits a while for them to go."""
    os.kill(1, signal.SIGTERM)
    deadline = time.monotonic() + _END_SECONDS
    while not os.path.exists(ENDED_MARK) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def has_expired() -> bool:
    return os.path.lexists(TREE + EXPIRED_MARK)
