import pytest

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.integration.test_reports.support import RUNNERS_IMAGE, open_project


@pytest.fixture(scope="session")
async def default_project(stack):
    async with open_project(stack, default_image_name(DEFAULT_BASE_IMAGE)) as opened:
        yield opened


@pytest.fixture
async def project(default_project):
    """An empty workspace in the default image."""
    await default_project.clear()
    return default_project


@pytest.fixture(scope="session")
async def runners_project(stack):
    # Go's cache is out of the way of `clear`, since filling it takes many seconds.
    async with open_project(stack, RUNNERS_IMAGE, env={"GOCACHE": "/tmp/.go"}) as opened:
        yield opened


@pytest.fixture
async def runners(runners_project):
    """An empty workspace in the image that `make test-runners` builds."""
    await runners_project.clear()
    return runners_project
