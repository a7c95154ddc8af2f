"""Sandbox time, by a clock that the test sets."""

from types import SimpleNamespace

import pytest

from sandbox_service.lifecycle.meter import KEPT_HOURS, Meter

HOUR = 500_000


@pytest.fixture
def clock():
    return SimpleNamespace(now=HOUR * 3600.0)


@pytest.fixture
def restart(tmp_path, clock):
    async def opened(folder=tmp_path):
        await (meter := Meter(folder / "meter.sqlite", lambda: clock.now)).open()
        return meter

    return opened


async def counted(meter, tenant=None):
    return [(h.hour - HOUR, h.tenant, h.seconds) for h in await meter.hours(tenant, (0, ""), 99)]


async def test_time_goes_to_its_tenant_and_its_hour(restart, clock):
    meter = await restart()
    clock.now += 3590
    for sandbox_id, tenant in (("1", "ann"), ("2", "ann"), ("3", "bob")):
        meter.start(sandbox_id, tenant)
    clock.now += 4
    meter.stop("3")
    clock.now += 16

    assert await counted(meter) == [(0, "ann", 20), (0, "bob", 4), (1, "ann", 20)]
    assert await counted(meter, "bob") == [(0, "bob", 4)]


async def test_after_a_crash_only_an_adopted_sandbox_counts_for_the_gap(restart, clock):
    meter = await restart()
    for name in ("adopted", "resumed", "gone"):
        meter.start(name, name)
    clock.now += 10
    (before, *_) = await meter.hours(None, (0, ""), 9)
    clock.now += 100

    meter = await restart()
    meter.start("adopted", "adopted", is_adopted=True)
    meter.start("resumed", "resumed")
    clock.now += 1

    assert await counted(meter) == [(0, "adopted", 111), (0, "gone", 10), (0, "resumed", 11)]
    assert {each.meter_id for each in await meter.hours(None, (0, ""), 9)} == {before.meter_id}


async def test_what_cannot_be_saved_is_saved_later(restart, clock, tmp_path):
    meter = await restart(tmp_path / "missing")
    meter.start("1", "ann")
    clock.now += 5
    with pytest.raises(Exception, match="count of sandbox time"):
        await counted(meter)

    (tmp_path / "missing").mkdir()
    assert await counted(meter) == [(0, "ann", 5)]


async def test_a_damaged_file_makes_way_for_another_meter(restart, clock, tmp_path):
    ids = []
    for _ in range(2):
        meter = await restart()
        meter.start("1", "ann")
        clock.now += 5
        (hour,) = await meter.hours(None, (0, ""), 9)
        ids.append(hour.meter_id)
        (tmp_path / "meter.sqlite").write_text("not a database" * 100)

    assert hour.seconds == 5 and ids[0] != ids[1]


async def test_old_hours_are_forgotten(restart, clock):
    meter = await restart()
    for _ in range(2):
        meter.start("1", "ann")
        clock.now += 1
        meter.stop("1")
        await meter.save()
        clock.now += (KEPT_HOURS + 1) * 3600

    assert await counted(meter) == [(KEPT_HOURS + 1, "ann", 1)]
