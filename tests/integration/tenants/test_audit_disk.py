"""The audit log shares the data disk, and never fills it."""

import json

from structlog.testing import capture_logs

from tests.support.disks import MIB, fill, free, small_disk
from workcell._server.audit import AuditLog
from workcell._server.masking import Masker


def write(path, lines):
    log = AuditLog(path, Masker())
    for number in range(lines):
        log.write({"task_id": "x" * 1000}, number=number)
    log.close()


def test_it_takes_a_small_share_of_a_small_disk(tmp_path):
    with small_disk(tmp_path / "disk", 16 * MIB) as disk:
        write(disk / "audit.jsonl", 5000)

        assert free(disk) > 14 * MIB
        newest = (disk / "audit.jsonl").read_text().splitlines()[-1]
        assert json.loads(newest)["number"] == 4999


def test_it_leaves_the_reserve_alone_and_loses_no_line(tmp_path):
    with small_disk(tmp_path / "disk", 16 * MIB) as disk, capture_logs() as logged:
        fill(disk, leaving=3 * MIB)
        write(disk / "audit.jsonl", 100)

        assert free(disk) == 3 * MIB
        assert [json.loads(each["record"])["number"] for each in logged] == list(range(100))
