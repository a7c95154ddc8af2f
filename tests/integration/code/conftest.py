import pytest

from tests.support.sandboxes import create, private_service


@pytest.fixture(scope="session")
async def service_and_stub(tmp_path_factory):
    """With the default image, which has ipykernel."""
    folder = tmp_path_factory.mktemp("code")
    async with private_service(folder, WORKCELL_SANDBOX_IMAGE="") as (service, stub):
        yield service, stub
        assert '"level": "error"' not in service.log()


@pytest.fixture(scope="session")
def stub(service_and_stub):
    return service_and_stub[1]


@pytest.fixture(scope="module")
async def box(stub):
    async with await create(stub) as shared:
        yield shared
