"""No tenant's tasks keep another's from running."""

from tests.integration.tenants import slots
from tests.support.stack import another_agent


async def test_slots_are_shared_fairly(stack, tmp_path):
    async with another_agent(stack, tmp_path, **slots.settings(1)) as other:
        await slots.check_sharing([other])
