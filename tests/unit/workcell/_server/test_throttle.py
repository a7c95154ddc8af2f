"""A tenant's rate of calls."""

from hypothesis import given
from hypothesis import strategies as st

from workcell._server.throttle import BURST_SECONDS, Throttle
from workcell._tenant_limits import TenantLimits
from workcell.errors import ResourceExhaustedError


@given(st.floats(0.1, 100), st.lists(st.floats(0, 0.5), max_size=300))
def test_no_pattern_of_calls_beats_the_rate_by_more_than_a_burst(rate, gaps):
    now, admitted = 0.0, 0
    throttle = Throttle(lambda _: TenantLimits(requests_per_second=rate), lambda: now)
    for gap in gaps:
        now += gap
        try:
            with throttle.call("tenant"):
                admitted += 1
        except ResourceExhaustedError:
            assert admitted >= BURST_SECONDS * rate - 1e-6
    assert admitted <= (now + BURST_SECONDS) * rate + 1
