import pytest

from tests.integration.tenants.support import Operator


@pytest.fixture(scope="session")
def operator(frontend):
    return Operator(frontend.stack)
