import pytest

from tests.kubernetes.driver.support import new_namespace, service_in


@pytest.fixture
def cluster():
    with new_namespace() as own:
        yield own


@pytest.fixture(scope="session")
def shared_cluster():
    with new_namespace() as shared:
        yield shared


@pytest.fixture(scope="session")
async def served(shared_cluster, tmp_path_factory):
    """A service and its stub. The operator allows root, so only the driver refuses it."""
    variables = {
        "WORKCELL_ALLOW_ROOT": 1,
        "WORKCELL_ALLOW_WRITABLE_ROOT": 1,
        "WORKCELL_MAX_PROCESSES": 5000,  # Above the podPidsLimit of scripts/kube.
    }
    async with service_in(shared_cluster, tmp_path_factory.mktemp("pods"), **variables) as started:
        yield started
        assert "Traceback" not in started[0].log()


@pytest.fixture(scope="session")
def stub(served):
    return served[1]
