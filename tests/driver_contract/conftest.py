import pytest

from sandbox_service.instance import Instance
from sandbox_service.settings import SandboxSettings
from tests.support.platforms import PLATFORM, VARIABLES
from tests.support.services import DEBIAN_IMAGE

PLATFORM_SETTINGS = {name.removeprefix("WORKCELL_").lower(): VARIABLES[name] for name in VARIABLES}


@pytest.fixture
async def new_driver(tmp_path):
    """Opens a driver for the instance of this name. Whatever it started is removed afterwards."""
    opened, instances = [], {}

    async def open_driver(name="first"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        settings = SandboxSettings(
            data_dir=folder,
            sandbox_image=DEBIAN_IMAGE,
            toolbox_image=DEBIAN_IMAGE,
            **PLATFORM_SETTINGS,
        )
        instances[name] = instances.get(name) or Instance(settings, ephemeral=True)
        opened.append(driver := PLATFORM.new_driver(instances[name], settings))
        await driver.open()
        return driver

    yield open_driver
    for driver in opened:
        await driver.close(set())
    for instance in instances.values():
        instance.close()


@pytest.fixture
async def driver(new_driver):
    return await new_driver()
