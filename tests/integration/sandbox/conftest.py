import pytest

from tests.support.sandboxes import CLEAN_UP, create, private_service
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE


@pytest.fixture(scope="session")
async def shared_service(tmp_path_factory):
    async with private_service(tmp_path_factory.mktemp("sandbox")) as service_and_stub:
        yield service_and_stub


@pytest.fixture(scope="session")
def stub(shared_service):
    return shared_service[1]


@pytest.fixture(scope="session", params=[DEBIAN_IMAGE, BUSYBOX_IMAGE], ids=["debian", "busybox"])
def image(request):
    return request.param


@pytest.fixture(scope="session")
async def shared_box(stub, image):
    async with await create(stub, image=image) as box:
        yield box


@pytest.fixture
async def box(shared_box):
    """A sandbox on each image, with no process and an empty workspace. Tests share it."""
    await shared_box.output(CLEAN_UP)
    return shared_box


@pytest.fixture
async def fresh_box(stub, image):
    """A sandbox on each image that no other test has used, as snapshots and epochs need."""
    async with await create(stub, image=image) as box:
        yield box
