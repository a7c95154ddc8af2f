import pytest

from tests.support.cluster import running_cluster


@pytest.fixture(scope="session")
async def shared(postgres, temporal, tmp_path_factory):
    async with running_cluster(postgres, temporal, tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
async def cluster(shared):
    """Two replicas. A test may kill whatever it likes, and the next one gets it back."""
    await shared.revive()
    return shared
