import pytest

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.support.stack import running_stack


@pytest.fixture(scope="module")
async def online(tmp_path_factory, mirror_settings):
    settings = mirror_settings | {"WORKCELL_SANDBOX_IMAGE": default_image_name(DEFAULT_BASE_IMAGE)}
    async with running_stack(tmp_path_factory.mktemp("online"), settings) as stack:
        yield stack
