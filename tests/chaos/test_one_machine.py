"""SIGKILL of either service, or both, at seeded random moments."""

import asyncio
import random

import pytest

from tests.chaos.workload import Workload
from tests.support.stack import running_stack

SEED = 1
LONGEST_CALM_SECONDS = 1.2


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("kills", [6, pytest.param(1000, marks=pytest.mark.slow)])
async def test_nothing_is_lost_repeated_skipped_or_leaked(tmp_path, kills):
    chance = random.Random(SEED)
    no_pool = {"WORKCELL_POOL_SIZE": 0}
    async with running_stack(tmp_path, no_pool, WORKCELL_KEEP_SANDBOX_SECONDS=0) as stack:
        workload = Workload(lambda: stack)
        choices = [[stack.agent], [stack.sandbox], [stack.agent, stack.sandbox]]
        async with workload.running():
            for _ in range(kills):
                await asyncio.sleep(chance.uniform(0, LONGEST_CALM_SECONDS))
                victims = chance.choice(choices)
                await asyncio.gather(*(victim.kill() for victim in victims))
                await asyncio.gather(*(victim.start() for victim in victims))
        await workload.count_leaks(stack)

    tally = workload.tally
    print(f"\n{kills} kills, {tally}")
    assert tally.tasks and tally.faults() == {}
    assert tally.sandboxes_lost == 0, "a service's death must not cost a sandbox"
