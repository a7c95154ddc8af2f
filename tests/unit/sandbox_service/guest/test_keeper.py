"""How long a pod's keeper holds the files after its guest has ended, with no service there."""

import socket
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sandbox_service.guest.pod import keeper

PAUSED_SECONDS = 86400


@pytest.mark.parametrize(
    ("is_resumed", "reports", "held"),
    [
        (False, b"", 120),
        (True, b"", PAUSED_SECONDS),
        (True, b"0 600\n", 600),
        (False, b"0 600\n1 600\n", PAUSED_SECONDS),
    ],
    ids=["new", "resumed, and not yet claimed", "resumed, and claimed", "pauses when idle"],
)
def test_files_are_held_while_they_may_be_wanted(tmp_path, monkeypatch, is_resumed, reports, held):
    listener, sleeps = socket.create_server(("127.0.0.1", 0)), []
    with socket.create_connection(listener.getsockname()) as guest:
        guest.sendall(reports)
    if is_resumed:
        (tmp_path / "restored").mkdir()
    stand_ins = {
        "TREE": str(tmp_path),
        "RESTORED_MARK": tmp_path / "restored",
        "ENDED_MARK": tmp_path / "ended",
        "signal": Mock(),
        "socket": SimpleNamespace(create_server=lambda _: listener),
        "time": SimpleNamespace(monotonic=time.monotonic, sleep=sleeps.append),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(keeper, name, value)
    monkeypatch.setattr(sys, "argv", ["keeper", str(PAUSED_SECONDS)])

    keeper.main()

    assert sleeps == [held]
