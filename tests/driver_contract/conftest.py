"""To hold a new driver to the contract, add it to DRIVERS."""

import pytest

from sandbox_service.drivers.docker.driver import DockerDriver
from sandbox_service.instance import Instance
from sandbox_service.settings import SandboxSettings
from tests.support.services import DEBIAN_IMAGE

DRIVERS = {"docker": DockerDriver}


@pytest.fixture(params=DRIVERS)
async def new_driver(request, tmp_path):
    """Opens a driver for the instance of this name. Whatever it started is removed afterwards."""
    opened, instances = [], {}

    async def open_driver(name="first"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        settings = SandboxSettings(
            data_dir=folder, sandbox_image=DEBIAN_IMAGE, toolbox_image=DEBIAN_IMAGE
        )
        instances[name] = instances.get(name) or Instance(settings, ephemeral=True)
        opened.append(driver := DRIVERS[request.param](instances[name], settings))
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
