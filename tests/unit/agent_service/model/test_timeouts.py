"""The one alarm of a call follows a deadline that moves either way."""

import asyncio

import pytest

from agent_service.model.failures import CallError
from agent_service.model.timeouts import Gaps, StallTimer, Timeouts

LONG, SHORT = 600, 0.05


async def test_the_first_output_brings_the_deadline_nearer():
    timeouts = Timeouts(Gaps(LONG, SHORT), Gaps(LONG, LONG), LONG)
    async with asyncio.timeout(30), StallTimer(timeouts) as timer:
        await timer.wait(asyncio.sleep(2 * SHORT))
        timer.heard_output(is_finished=False)
        with pytest.raises(CallError, match=r"no data for 0\.05 s"):
            await timer.wait(asyncio.sleep(LONG))


async def test_a_deadline_that_passes_between_two_waits_ends_only_the_next():
    timeouts = Timeouts(Gaps(LONG, LONG), Gaps(LONG, LONG), SHORT)
    async with asyncio.timeout(30), StallTimer(timeouts) as timer:
        await timer.wait(asyncio.sleep(0))
        await asyncio.sleep(2 * SHORT)
        with pytest.raises(CallError, match="took over"):
            await timer.wait(asyncio.sleep(LONG))
