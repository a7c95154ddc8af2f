"""No tenant's tasks keep another's from running."""

from tests.integration.tenants import places
from tests.support.stack import another_agent
from workcell._server.fair_queue import FairQueue


async def test_places_are_shared_fairly(stack, tmp_path):
    async with another_agent(stack, tmp_path, **places.settings(1)) as other:
        await places.check_sharing([other])


def test_tenants_that_hold_as_many_take_turns():
    queue, order = FairQueue(), []
    for item in ("a1", "a2", "a3", "b1", "b2", "c1"):
        queue.add(item[0], item)
    queue.add("b", "b0", first=True)
    while waiting := queue.in_turn():
        tenant, item = waiting[0]
        queue.take(tenant, item)
        queue.release(tenant)
        order.append(item)

    assert order == ["a1", "b0", "c1", "a2", "b1", "a3", "b2"]
