from contextlib import asynccontextmanager, closing
from functools import partial

import pytest

from sandbox_service.api.commands import run_request
from sandbox_service.egress.gate import Gate
from sandbox_service.instance import Instance
from sandbox_service.lifecycle.registry import SandboxRegistry
from sandbox_service.settings import SandboxSettings
from tests.support.fake_driver import FakeDriver


@pytest.fixture
def driver():
    return FakeDriver()


@pytest.fixture
def running(driver, tmp_path):
    """A registry's life. Each one of a test has the same driver and data, as after a restart."""

    @asynccontextmanager
    async def run(pool_size=0, **values):
        settings = SandboxSettings(data_dir=tmp_path, pool_size=pool_size, **values)
        with closing(Instance(settings, ephemeral=False)) as instance:
            gate, run_command = Gate(settings, bytes(32)), partial(run_request, settings=settings)
            registry = SandboxRegistry(driver, instance, gate, settings, run_command)
            await registry.start()
            try:
                yield registry
            finally:
                registry.interrupt()
                await registry.close()

    return run
