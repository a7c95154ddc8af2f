from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_service.frontends.console.overview.charts import MAX_SERIES, stacked_bars
from agent_service.frontends.console.overview.usage import METRICS

DAYS = [date(2027, 1, 1) + timedelta(days=n) for n in range(3)]
POINTS = st.tuples(st.sampled_from(DAYS), st.sampled_from("abcdefghi"), st.floats(1e-9, 1e12))


@given(st.lists(POINTS, min_size=1), st.sampled_from([each.units for each in METRICS.values()]))
def test_a_chart_loses_nothing_and_stays_in_its_frame(points, units):
    chart = stacked_bars(DAYS, points, units)

    assert len(chart.series) <= MAX_SERIES and 2 <= len(chart.ticks) <= 6
    for bar in chart.bars:
        total = sum(value for day, _, value in points if day == bar.day)
        assert sum(piece.value for piece in bar.pieces) == pytest.approx(total)
        assert all(-1e-6 <= piece.top <= 100 for piece in bar.pieces)


@pytest.mark.parametrize(
    ("highest", "labels"),
    [(9000, ["0 s", "1 h", "2 h", "3 h"]), (130, ["0 s", "1 min", "2 min", "3 min"])],
)
def test_time_has_round_ticks(highest, labels):
    metric = METRICS["time"]
    chart = stacked_bars(DAYS, [(DAYS[0], "a", highest)], metric.units)

    assert [metric.text(value) for value, _ in chart.ticks] == labels
