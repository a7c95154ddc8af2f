"""The kernel's counters, in both of their formats."""

import pytest

from sandbox_service.guest.counters import Counters


@pytest.mark.parametrize(
    ("files", "counts"),
    [
        (
            {
                "memory.events": "low 0\nhigh 0\nmax 52\noom 4\noom_kill 3\noom_group_kill 0\n",
                "pids.events": "max 7\n",
            },
            (3, 7),
        ),
        (
            {
                "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n",
                "pids/pids.events": "max 7\n",
            },
            (3, 7),
        ),
        ({}, (0, 0)),
    ],
    ids=["v2", "v1", "none"],
)
def test_counters_are_read_under_either_cgroup_version(tmp_path, files, counts):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    counters = Counters(str(tmp_path))
    assert (counters.oom_kills(), counters.refused_forks()) == counts
