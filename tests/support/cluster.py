"""Replicas, each with its sidecar, on one database and one scripted model."""

import asyncio
import signal
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import grpc
import psycopg

from tests.support.servers import sql
from tests.support.services import AUTH, ServiceProcess
from tests.support.stack import Stack, agent_process, remove_from_engine
from workcell.agent import v1 as pb
from workcell.testing import ScriptedModel


def cluster_variables(database_url, temporal):
    return {
        "WORKCELL_DATABASE_URL": database_url,
        "WORKCELL_TEMPORAL_ADDRESS": temporal.address,
        "WORKCELL_SECRET_KEY": "secret-key-for-tests",
    }


class Cluster:
    """Each replica is a `Stack`: `.agent`, its sidecar `.sandbox`, and a caller who asks it."""

    def __init__(self, postgres, temporal, variables, replicas):
        self.postgres, self.temporal, self.replicas = postgres, temporal, replicas
        self.variables, self.url = variables, variables["WORKCELL_DATABASE_URL"]
        self.folders = [replica.agent.data_dir for replica in replicas]

    def sql(self, statement, *values):
        return sql(self.url, statement, *values)

    async def worker_of(self, task):
        """The replica that runs the task, and then the others."""
        described = await self.temporal.client.get_workflow_handle(task.id).describe()
        [running] = described.raw_description.pending_activities
        pid = int(running.last_worker_identity.partition("@")[0])
        assert pid in [replica.agent.process.pid for replica in self.replicas]
        return sorted(self.replicas, key=lambda replica: replica.agent.process.pid != pid)

    async def is_asleep(self, task):
        described = await self.temporal.client.get_workflow_handle(task.id).describe()
        return not described.raw_description.pending_activities

    async def is_serving(self):
        listings = (r.stub.ListTasks(pb.ListTasksRequest(), metadata=AUTH) for r in self.replicas)
        return {await listing.code() for listing in listings} == {grpc.StatusCode.OK}

    def has_let_go(self, replica, task):
        lines = replica.agent.log().split("\n")
        return any(task.id in line and "run_stopped" in line for line in lines)

    def blocked(self, statement):
        """How many statements that start so wait for a lock."""
        waiting = "SELECT query FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
        return sum(query.startswith(statement) for (query,) in self.sql(waiting))

    @contextmanager
    def locked(self, table, mode):
        """Gives a function that ends the lock early."""
        with psycopg.connect(self.url) as connection:
            connection.execute(f"LOCK TABLE {table} IN {mode} MODE")
            yield connection.commit

    @contextmanager
    def stalling_commits(self, table, condition="true"):
        """A commit that adds such a row goes through only when the given function is called."""
        self.sql(
            "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM pg_advisory_xact_lock(0); RETURN NULL; END';"
            f"CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON {table} INITIALLY DEFERRED "
            f"FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION stall()"
        )
        try:
            with psycopg.connect(self.url) as connection:
                connection.execute("SELECT pg_advisory_xact_lock(0)")
                yield connection.commit
        finally:
            self.sql("DROP FUNCTION stall CASCADE")

    async def revive(self):
        services = [service for each in self.replicas for service in (each.sandbox, each.agent)]
        await asyncio.gather(*(s.start() for s in services if s.process.returncode is not None))


@contextmanager
def frozen(*services):
    for service in services:
        service.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for service in services:
            service.process.send_signal(signal.SIGCONT)


@asynccontextmanager
async def running_cluster(postgres, temporal, folder, size=2, sidecar_variables=None, **variables):
    variables = cluster_variables(postgres.new_database(), temporal) | variables

    async def start_replica(data_dir):
        ending.push_async_callback(remove_from_engine, data_dir)
        own = {"WORKCELL_POOL_SIZE": 0} | (sidecar_variables or {})
        sidecar = ServiceProcess("sandbox_service", data_dir, **own)
        await ending.enter_async_context(sidecar)
        agent = agent_process(model, sidecar, data_dir, **variables)
        replica = Stack(model, sidecar, await ending.enter_async_context(agent))
        ending.push_async_callback(replica.close)
        return replica

    async with ScriptedModel() as model, AsyncExitStack() as ending:
        async with asyncio.TaskGroup() as group:  # together, on an empty database
            starts = [group.create_task(start_replica(folder / str(n))) for n in range(size)]
        yield Cluster(postgres, temporal, variables, [start.result() for start in starts])
