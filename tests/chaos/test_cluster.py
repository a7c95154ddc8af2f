"""Replicas are killed, stopped and frozen, and the servers crash, at seeded random moments."""

import asyncio
import os
import random
from collections import Counter

import pytest

from agent_service.dispatch.cluster.workflows import HEARTBEAT_TIMEOUT
from tests.chaos.workload import Workload
from tests.support.cluster import frozen, running_cluster

SEED = 1
ROUNDS = int(os.environ.get("CHAOS_ROUNDS", 4))
LONGEST_CALM_SECONDS = 6
# Past the heartbeat, so that the thawed replica meets its successor.
FREEZE_SECONDS = 2.5 * HEARTBEAT_TIMEOUT.total_seconds()


async def kill_replica(cluster, replica):
    await replica.agent.kill()


async def stop_replica(cluster, replica):
    assert await replica.agent.stop() == 0


async def kill_machine(cluster, replica):
    await asyncio.gather(replica.agent.kill(), replica.sandbox.kill())
    await asyncio.sleep(FREEZE_SECONDS)


async def freeze_replica(cluster, replica):
    with frozen(replica.agent):
        await asyncio.sleep(FREEZE_SECONDS)


async def freeze_machine(cluster, replica):
    with frozen(replica.agent, replica.sandbox):
        await asyncio.sleep(FREEZE_SECONDS)


async def crash_postgres(cluster, _):
    await cluster.postgres.crash()
    await cluster.postgres.start()


async def crash_temporal(cluster, _):
    await cluster.temporal.crash()
    await cluster.temporal.start()


FAULTS = [
    kill_replica,
    stop_replica,
    kill_machine,
    freeze_replica,
    freeze_machine,
    crash_postgres,
    crash_temporal,
]


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_nothing_is_lost_repeated_skipped_or_leaked(postgres, temporal, tmp_path):
    chance, picking = random.Random(SEED), random.Random(SEED)
    faults = chance.sample(FAULTS * ROUNDS, len(FAULTS) * ROUNDS)
    keeping_none = {"WORKCELL_KEEP_SANDBOX_SECONDS": 0}
    async with running_cluster(postgres, temporal, tmp_path, **keeping_none) as cluster:
        workload = Workload(lambda: picking.choice(cluster.replicas))
        async with workload.running(callers=4):
            for fault in faults:
                await asyncio.sleep(chance.uniform(1, LONGEST_CALM_SECONDS))
                await fault(cluster, chance.choice(cluster.replicas))
                await cluster.revive()
        await workload.count_leaks(*cluster.replicas)

    tally = workload.tally
    counts = ", ".join(f"{n} {fault.__name__}" for fault, n in Counter(faults).items())
    print(f"\n{counts}; {tally}; {tally.sandboxes_lost} sandboxes rebuilt")
    assert tally.tasks and tally.faults() == {}
