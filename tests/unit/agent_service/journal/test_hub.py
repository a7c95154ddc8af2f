"""A subscriber goes back to the store when it has heard nothing for a while, and only then."""

import asyncio

from agent_service.journal import hub as hub_module
from agent_service.journal.hub import LocalHub
from workcell.agent import v1 as pb

EVENT = pb.Event(task_id="task", text_delta=pb.TextDelta(text="a"))


async def test_each_silence_ends_in_a_poll_and_each_event_puts_it_off(monkeypatch):
    monkeypatch.setattr(hub_module, "POLL_SECONDS", 0.05)
    hub, loop = LocalHub(), asyncio.get_running_loop()
    async with asyncio.timeout(30):
        with hub.subscribe("task") as subscription:
            for _ in range(2):
                for _ in range(8):
                    loop.call_later(0.01, hub.publish, EVENT, 1)
                    assert await subscription.next() == (EVENT, 1)
                heard_at = loop.time()
                assert await subscription.next() is None
                assert loop.time() - heard_at > 0.045
            await asyncio.sleep(0.1)
            assert await subscription.next() is None
