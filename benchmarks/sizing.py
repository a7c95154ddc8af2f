"""What one task costs each part of a cluster, and from that, what 10,000 at once need.

docs/operate/sizing.md has the same arithmetic in words.
"""

import asyncio
import base64
import json
import math
import random
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from agent_service.dispatch.cluster.notifier import CLUSTER_COMMITS_PER_SECOND, Notifier
from benchmarks.agent import UNLIMITED, Figures
from benchmarks.measure import Figure, mib, ms
from tests.integration.cluster.support import as_tenant
from tests.support.cluster import Cluster, running_cluster
from tests.support.servers import PostgresServer, TemporalServer
from tests.support.stack import DONE, Stack, Task, bash
from workcell.agent import v1 as pb

CLUSTER_TASKS, CLUSTER_REPLICAS = 10_000, 100
STEP_SECONDS, STEPS_A_TASK = 10, 30
STEP_RATE = CLUSTER_TASKS / STEP_SECONDS
TARGET_USE, GIB = 0.7, 2**30
STREAM_SECONDS, REPLY_WORDS, PROMPT_WORDS = 7, 100, 12_000
TASKS, MEASURED_STEPS, COMMITS = 50, 3, 200
AGENT, SIDECAR, ENGINE = "the agent service", "the sandbox service", "the engine and the sandboxes"
POSTGRES, TEMPORAL = "PostgreSQL", "Temporal"

_LIMITS = {"*": {"running_tasks": 2 * CLUSTER_TASKS, "sandboxes": 128, "daily_usd": 1e6}}
# The rest of a full cluster, for the queries that read every unfinished task or every lease.
_OTHER_TASKS = f"""
    INSERT INTO tasks (id, tenant, request_hash, goal, status, epoch, last_sequence, created_at)
    SELECT 'other_' || n, 'bench', '', repeat('goal ', 40), {pb.TASK_STATUS_RUNNING}, 1, 1, 0
    FROM generate_series(1, {CLUSTER_TASKS}) n;
    INSERT INTO sandboxes (id, address, tenant, task_id)
    SELECT id, 'other', tenant, id FROM tasks WHERE id LIKE 'other%';
    ANALYZE
"""
_random = random.Random(0)


class DurablePostgres(PostgresServer):
    def command(self) -> list[Any]:
        return [*super().command(), "-c", "fsync=on", "-c", "max_connections=250"]


def _words(count: int) -> str:
    return " ".join(_random.randbytes(4).hex()[:7] for _ in range(count))


def _cpu_seconds(pid: int) -> float:
    """With its children, living or not."""
    process, total = psutil.Process(pid), 0.0
    for each in (process, *process.children()):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def _backend_seconds(postgres: PostgresServer) -> float:
    """From the scheduler's nanoseconds: each of many connections may use less than one tick."""
    backends = psutil.Process(postgres.process.pid).children()
    return sum(int(Path(f"/proc/{b.pid}/schedstat").read_text().split()[0]) for b in backends) / 1e9


@dataclass(frozen=True)
class Reading:
    cpu: dict[str, float]
    agent_memory: int
    other_memory: int
    journal_bytes: int
    log_bytes: int

    @classmethod
    def of(cls, cluster: Cluster) -> "Reading":
        """The engine's share is all that the machine does besides, so it must be otherwise idle."""
        agents = [replica.agent.process.pid for replica in cluster.replicas]
        cpu = {
            AGENT: sum(map(_cpu_seconds, agents)),
            SIDECAR: _cpu_seconds(cluster.replicas[0].sandbox.process.pid),
            POSTGRES: _cpu_seconds(cluster.postgres.process.pid),
            TEMPORAL: _cpu_seconds(cluster.temporal.process.pid),
        }
        machine, memory, own = psutil.cpu_times(), psutil.virtual_memory(), psutil.Process()
        busy = machine.user + machine.nice + machine.system + machine.irq + machine.softirq
        cpu[ENGINE] = busy - sum(cpu.values()) - sum(own.cpu_times()[:2])
        resident = sum(psutil.Process(pid).memory_info().rss for pid in agents)
        others = memory.total - memory.available - resident - own.memory_info().rss
        [(journal, log)] = cluster.sql(
            "SELECT pg_total_relation_size('events'), pg_current_wal_lsn() - '0/0'"
        )
        return cls(cpu, resident, others, journal, int(log))


class Load:
    """Once all of its tasks have started, they take their steps at an even pace."""

    def __init__(self, caller: Stack) -> None:
        self._caller = caller
        self._all_started = asyncio.Barrier(TASKS + 1)
        self._zero = 0.0
        self.steps, self.worst_delay = 0, 0.0

    def start(self, number: int) -> Task:
        steps = [self._step(number, step) for step in range(MEASURED_STEPS + 1)]
        marker = self._caller.script([*steps, self._step(number, len(steps), DONE)])
        return self._caller.submit(
            pb.RunTaskRequest(
                goal=f"{marker} {_words(PROMPT_WORDS)}",
                workspace={"files": {f"file{n}": _words(250).encode() for n in range(20)}},
                checks=["test -s notes"],
                budget=UNLIMITED,
            )
        )

    async def until_steady(self) -> None:
        await self._all_started.wait()
        await asyncio.sleep(STEP_SECONDS)

    def _step(self, number: int, step: int, last: Any = None) -> Any:
        speech = {"text": _words(REPLY_WORDS), "stream_seconds": STREAM_SECONDS}

        async def turn(_: Any) -> Any:
            if not step:
                await self._all_started.wait()
                self._zero = self._zero or time.monotonic()
            wait = self._zero + (step + number / TASKS) * STEP_SECONDS - time.monotonic()
            if last:
                return await asyncio.sleep(wait, last)
            self.worst_delay = max(self.worst_delay, -wait)
            await asyncio.sleep(wait)
            self.steps += 1
            return speech | bash(f"cat file{step} | tee -a notes")

        return turn


@asynccontextmanager
async def _cluster(postgres: PostgresServer) -> AsyncIterator[tuple[Cluster, Stack]]:
    """One replica runs the tasks and the other serves their callers, as is usual among many."""
    limits = {"WORKCELL_TENANT_LIMITS": json.dumps(_LIMITS)}
    settings = limits | {"WORKCELL_MAX_RUNNING_TASKS": TASKS + 1}
    with tempfile.TemporaryDirectory() as folder:
        async with (
            TemporalServer() as temporal,
            running_cluster(postgres, temporal, Path(folder), 2, limits, **settings) as cluster,
        ):
            front = cluster.replicas[1]
            await asyncio.gather(front.agent.stop(), front.sandbox.stop())
            await front.agent.start()  # With no sidecar, it takes no tasks.
            caller = as_tenant(front, "bench")
            (await caller.run([bash("true"), DONE])).assert_succeeded()
            cluster.sql(_OTHER_TASKS)
            yield cluster, caller


async def _seconds_a_commit(postgres: PostgresServer, size: int) -> float:
    """PostgreSQL's CPU, when a replica sends so many bytes, shared among all of the others."""
    parameters = {"conninfo": postgres.url("postgres")}
    arrivals: asyncio.Queue[str] = asyncio.Queue()
    notifiers = [
        Notifier(parameters, lambda sender, _: arrivals.put_nowait(sender), lambda: None)
        for _ in range(CLUSTER_REPLICAS)
    ]
    async with AsyncExitStack() as ending:
        for notifier in notifiers:
            await ending.enter_async_context(notifier.connected())
        names = []
        for notifier in notifiers:
            notifier.send("hello")
            [name] = {await arrivals.get() for _ in notifiers[1:]}
            names.append(name)
        before = _backend_seconds(postgres)
        for number in range(COMMITS):
            sender = number % CLUSTER_REPLICAS
            for name in names[:sender] + names[sender + 1 :]:
                notifiers[sender].send("x" * (size // (CLUSTER_REPLICAS - 1)), name)
            for _ in names[1:]:
                await arrivals.get()
        return (_backend_seconds(postgres) - before) / COMMITS


def _forwarded_bytes(tasks: list[Task]) -> int:
    """As the hub encodes them. The first event has the long goal, which stands for a history."""
    kinds = ("started", "finished")
    events = (e for task in tasks for e in task.events if e.WhichOneof("kind") not in kinds)
    return sum(len(base64.b64encode(e.SerializeToString())) + len(e.task_id) + 10 for e in events)


async def sizing() -> Figures:
    async with DurablePostgres() as postgres:
        async with _cluster(postgres) as (cluster, caller), asyncio.TaskGroup() as group:
            load, idle = Load(caller), Reading.of(cluster)
            runs = [group.create_task(load.start(number).finish()) for number in range(TASKS)]
            await load.until_steady()
            first, earlier_steps = Reading.of(cluster), load.steps
            await asyncio.sleep(MEASURED_STEPS * STEP_SECONDS)
            last, steps = Reading.of(cluster), load.steps - earlier_steps
            tasks = await asyncio.gather(*runs)
            end = Reading.of(cluster)
        if failures := Counter(t.result.error.reason for t in tasks if not t.result.verified):
            raise RuntimeError(f"Not every task was verified: {dict(failures)}")
        forwarded = _forwarded_bytes(tasks) / load.steps
        batch = int(forwarded * STEP_RATE / CLUSTER_COMMITS_PER_SECOND)
        a_commit = await _seconds_a_commit(postgres, batch)

    late, cores = load.worst_delay, {}
    yield Figure(f"{TASKS} tasks: a step's longest delay", ms(late), "under 1 s", late < 1)
    for part in (AGENT, SIDECAR, ENGINE, POSTGRES, TEMPORAL):
        a_step = (last.cpu[part] - first.cpu[part]) / steps
        a_task = (end.cpu[part] - idle.cpu[part] - a_step * load.steps) / TASKS
        cores[part] = math.ceil(STEP_RATE * (a_step + a_task / STEPS_A_TASK))
        figure = f"{ms(a_step)} a step + {ms(a_task)} a task → {cores[part]} cores"
        yield Figure(f"CPU of {part}", figure)
    figure = f"{ms(a_commit)} a commit → {a_commit * CLUSTER_COMMITS_PER_SECOND:.1f} cores"
    yield Figure(f"CPU of PostgreSQL, to notify {CLUSTER_REPLICAS} replicas", figure)
    replicas = math.ceil(cores[AGENT] / TARGET_USE)
    figure = f"{replicas}, with {math.ceil(CLUSTER_TASKS / replicas)} tasks each"
    yield Figure(f"replicas, at {TARGET_USE:.0%} of a core", figure)
    base, a_task = idle.agent_memory / 2, (last.agent_memory - idle.agent_memory) / TASKS
    total = (base * replicas + a_task * CLUSTER_TASKS) / GIB
    figure = f"{mib(base)} a replica + {mib(a_task)} a task → {total:.0f} GiB"
    yield Figure(f"memory of {AGENT}", figure)
    a_task = (last.other_memory - idle.other_memory) / TASKS
    figure = f"{mib(a_task)} a task → {a_task * CLUSTER_TASKS / GIB:.0f} GiB"
    yield Figure("all other memory, with idle sandboxes", figure)
    for measure, size in (
        ("journal", (last.journal_bytes - first.journal_bytes) / steps),
        ("write-ahead log", (last.log_bytes - first.log_bytes) / steps),
        ("notifications", forwarded),
    ):
        yield Figure(measure, f"{size / 1e3:.1f} kB a step → {size * STEP_RATE / 1e6:.1f} MB/s")


BENCHMARKS = [sizing]
