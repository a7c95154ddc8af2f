"""The order in which waiting tenants get slots."""

from workcell._server.fair_queue import FairQueue


def test_tenants_that_hold_as_many_take_turns():
    queue, order = FairQueue(), []
    for item in ("a1", "a2", "a3", "b1", "b2", "c1"):
        queue.add(item[0], item)
    queue.add("b", "b0", first=True)
    while waiting := queue.heads():
        tenant, item = waiting[0]
        queue.take(tenant, item)
        queue.release(tenant)
        order.append(item)

    assert order == ["a1", "b0", "c1", "a2", "b1", "a3", "b2"]
