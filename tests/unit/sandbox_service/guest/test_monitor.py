"""The monitor's verdicts, at moments that a real sandbox meets only by chance."""

import random
from unittest.mock import create_autospec

from sandbox_service.guest import disk
from sandbox_service.guest.loop import Loop
from sandbox_service.guest.monitor import Monitor
from sandbox_service.guest.processes import Processes

LIMIT = 1 << 20


def test_a_full_disk_is_named_though_a_walk_had_already_passed_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "WORKSPACE", str(tmp_path))
    processes = create_autospec(Processes, instance=True, **{"count_threads.return_value": {}})
    settings = {
        "folders": [str(tmp_path)],
        "disk_bytes": LIMIT,
        "host_reserve_bytes": 0,
        "memory_bytes": 1 << 30,
        "processes": 1 << 22,
    }
    monitor = Monitor(Loop(), processes, settings, start_time=0)
    (file := tmp_path / "file").touch()
    before = monitor.begin()
    assert not monitor.disk.walk(seconds=-1)  # It pauses after the first file.

    file.write_bytes(random.Random(1).randbytes(LIMIT))

    assert monitor.limit_hit_since(before, walk=True) == "DISK_LIMIT"
