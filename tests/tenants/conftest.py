import pytest

from tests.tenants.support import Operator


@pytest.fixture(scope="session")
def operator(door):
    return Operator(door.stack)
