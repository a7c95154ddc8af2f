import pytest

from tests.integration.previews.support import sandbox_with_app, visitor
from tests.support.sandboxes import private_service


@pytest.fixture(scope="session")
async def stub(tmp_path_factory):
    """With no setting for previews, as on a laptop."""
    async with private_service(tmp_path_factory.mktemp("previews")) as (service, stub):
        yield stub
        assert '"level": "error"' not in service.log()


@pytest.fixture(scope="session")
async def box(stub):
    async with await sandbox_with_app(stub) as shared:
        yield shared


@pytest.fixture
async def http():
    async with visitor() as client:
        yield client
