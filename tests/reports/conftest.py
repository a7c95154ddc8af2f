import pytest

from sandbox_service.default_image import DEFAULT_BASE_IMAGE, default_image_name
from tests.reports.support import open_project


@pytest.fixture(scope="session")
async def default_project(stack):
    async with open_project(stack, default_image_name(DEFAULT_BASE_IMAGE)) as opened:
        yield opened


@pytest.fixture
async def project(default_project):
    """An empty workspace in the default image."""
    await default_project.clear()
    return default_project
