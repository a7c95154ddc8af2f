"""The audit log's file: rotation, floods and a slow disk."""

import json
import shutil
import threading
import time
from types import SimpleNamespace

from workcell._server import audit
from workcell._server.audit import OLDER_FILES, AuditLog
from workcell._server.masking import Masker


def numbers_in(path):
    return [json.loads(line)["number"] for line in path.read_text().splitlines()]


def test_a_disk_that_hangs_holds_up_no_call_and_loses_no_line(tmp_path, monkeypatch):
    log = AuditLog(path := tmp_path / "audit.jsonl", Masker())
    disk_answers, disk_usage = threading.Event(), shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda at: disk_answers.wait() and disk_usage(at))
    for number in range(100):
        log.write({}, number=number)
    assert numbers_in(path) == []
    disk_answers.set()
    log.close()

    assert numbers_in(path) == list(range(100))


def test_the_operator_may_move_the_file_away(tmp_path):
    log = AuditLog(path := tmp_path / "audit.jsonl", Masker())
    log.write({}, number=1)
    while not path.read_text():
        time.sleep(0.001)
    moved = path.rename(tmp_path / "moved")
    log.write({}, number=2)
    log.close()

    assert (numbers_in(moved), numbers_in(path)) == ([1], [2])


def test_callers_with_no_token_cannot_flood_the_audit_log(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 5000.0, sleep=time.sleep, time=time.time)
    monkeypatch.setattr(audit, "time", clock)
    log = AuditLog(path := tmp_path / "audit.jsonl", Masker())
    for _ in range(audit.ANONYMOUS_BURST + 50):
        log.write({}, token=None)
    log.write({}, token="acme")
    clock.monotonic = lambda: 5001.0
    log.write({}, token=None)
    log.close()

    *burst, named, later = map(json.loads, path.read_text().splitlines())
    assert (len(burst), named["token"], later["omitted"]) == (audit.ANONYMOUS_BURST, "acme", 50)


def test_the_audit_log_keeps_its_newest_files(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "FILE_BYTES", 4096)
    log = AuditLog(path := tmp_path / "audit.jsonl", Masker())
    for number in range(3000):
        log.write({}, number=number)
    log.close()

    older = [tmp_path / f"{path.name}.{age}" for age in range(OLDER_FILES, 0, -1)]
    assert set(tmp_path.iterdir()) == {*older, path}
    assert max(file.stat().st_size for file in tmp_path.iterdir()) <= 4096
    numbers = [number for file in (*older, path) for number in numbers_in(file)]
    assert numbers == list(range(numbers[0], 3000))
