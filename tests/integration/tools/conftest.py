import pytest

from tests.integration.tools.support import Site


@pytest.fixture(scope="session")
async def site():
    async with Site() as running:
        yield running
