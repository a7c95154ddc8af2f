import json

import pytest

from tests.support.cluster import running_cluster

LIMITS = {
    "busy": {"running_tasks": 2},
    "hoarder": {"stored_bytes": 1_500_000},
    "spender": {"daily_usd": 1},
}


@pytest.fixture(scope="session")
async def shared(postgres, temporal, tmp_path_factory):
    async with running_cluster(
        postgres,
        temporal,
        tmp_path_factory.mktemp("cluster"),
        WORKCELL_TENANT_LIMITS=json.dumps(LIMITS),
    ) as cluster:
        yield cluster


@pytest.fixture
async def cluster(shared):
    """Two replicas. A test may kill whatever it likes, and the next one gets it back."""
    await shared.revive()
    return shared
