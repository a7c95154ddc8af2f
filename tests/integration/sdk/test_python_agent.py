"""The Python client's calls for models and schedules. tests/integration/client has its tasks."""

import pytest

import workcell
from workcell import errors

pytestmark = pytest.mark.slow


@pytest.fixture
async def client(stack):
    async with workcell.Client(stack.agent.address) as connected:
        yield connected


async def test_models_can_be_listed_and_changed(client):
    before = await client.default_models()
    assert (await client.models())[0].name == before.primary
    assert await client.models("no such model") == []
    assert (await client.set_models(fallback="")).HasField("set_time")
    assert await client.set_models(use_settings=True) == before


async def test_schedules_reach_the_service_which_needs_a_cluster_for_them(client):
    creation = client.create_schedule({"goal": "Go", "check_timeout": 60}, interval=3600)
    for call in (creation, client.schedules(), client.delete_schedule("a")):
        with pytest.raises(errors.FailedPreconditionError, match="cluster"):
            await call
