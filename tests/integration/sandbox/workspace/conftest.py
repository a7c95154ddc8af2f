import pytest

from tests.support.workspace import Workspace


@pytest.fixture
async def files(box):
    await box.output("rm -rf ./* .[!.]*")
    return Workspace(box.stub, box.id)


@pytest.fixture
def fresh(fresh_box):
    return Workspace(fresh_box.stub, fresh_box.id)
