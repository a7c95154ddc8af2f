import os
from contextlib import asynccontextmanager
from importlib.util import find_spec
from unittest.mock import patch

import pytest

from tests.support.services import TOKEN, ServiceProcess, clean_environment
from tests.support.stack import containers_of, docker

# Inspect is only in the environment of `make test-inspect`, which fails if it finds no test.
collect_ignore_glob = [] if find_spec("inspect_ai") else ["test_*.py"]

# Empty, they name the image that users get.
DEFAULT_IMAGE = {"WORKCELL_SANDBOX_IMAGE": "", "WORKCELL_TOOLBOX_IMAGE": ""}


@pytest.fixture(scope="session")
async def service(tmp_path_factory):
    """A sandbox service that allows root, which the provider in this process is pointed at."""
    folder = tmp_path_factory.mktemp("inspect")
    root = {"WORKCELL_ALLOW_ROOT": 1, "WORKCELL_ALLOW_WRITABLE_ROOT": 1}
    try:
        async with ServiceProcess("sandbox_service", folder, **DEFAULT_IMAGE | root) as running:
            variables = clean_environment(
                WORKCELL_INSPECT_SERVER=running.address,
                WORKCELL_TOKEN=TOKEN,
                XDG_DATA_HOME=folder / "inspect-data",
            )
            with patch.dict(os.environ, variables, clear=True):
                yield running
    finally:
        if left := await containers_of(folder):
            await docker("rm", "--force", "--volumes", *left)


@pytest.fixture(scope="session")
def opened(service):
    """Opens a sample's sandbox through the same hooks as Inspect."""
    from workcell.inspect import WorkcellSandboxEnvironment as Provider

    @asynccontextmanager
    async def opened(config=None):
        await Provider.task_init("test", config)
        try:
            environments = await Provider.sample_init("test", config, {})
            yield environments["default"]
            await Provider.sample_cleanup("test", config, environments, False)
        finally:
            await Provider.task_cleanup("test", config, True)

    return opened
