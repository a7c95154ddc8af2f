"""An engine that would ignore every limit. `scripts/engines/run rootless-cgroup1` provides it."""

import pytest

from tests.integration.engines.support import refusal_to_start

pytestmark = pytest.mark.slow


async def test_a_rootless_engine_on_cgroup_v1_is_refused(tmp_path):
    assert "A rootless engine needs cgroup v2" in await refusal_to_start(tmp_path)
