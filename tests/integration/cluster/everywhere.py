"""A pytest plugin that runs one machine's tests on clusters, to show that callers see no change.

Each data folder gets a database. The shared stack has two replicas, and its calls alternate.
"""

from contextlib import asynccontextmanager
from functools import cache

import grpc
import pytest

from workcell.agent.v1.agent_pb2_grpc import AgentServiceStub

# These need the SQLite file: its lock, its triggers or its index.
ONLY_ON_ONE_MACHINE = """
    test_a_second_process_never_takes_over_live_tasks
    test_a_journal_is_searchable_until_its_task_is_deleted
    test_recording_survives_a_crash_and_happens_once
    test_a_crash_between_a_note_and_its_result_adds_it_once
""".split()


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[i for i in items if i.name in ONLY_ON_ONE_MACHINE])
    items[:] = [item for item in items if item.name not in ONLY_ON_ONE_MACHINE]


@pytest.fixture(scope="session", autouse=True)
def on_clusters(postgres, temporal):
    from tests.support import stack as stacks  # only now, so that pytest rewrites its asserts
    from tests.support.cluster import cluster_variables

    agent_process, running_stack = stacks.agent_process, stacks.running_stack
    database_of = cache(lambda data_dir: postgres.new_database())

    def replica_process(model, sandbox, data_dir, *arguments, **variables):
        variables = cluster_variables(database_of(data_dir), temporal) | variables
        return agent_process(model, sandbox, data_dir, *arguments, **variables)

    @asynccontextmanager
    async def two_replicas(data_dir, sandbox_variables=None, **variables):
        async with (
            running_stack(data_dir, sandbox_variables, **variables) as stack,
            replica_process(stack.model, stack.sandbox, data_dir, **variables) as second,
            grpc.aio.insecure_channel(
                f"ipv4:{stack.agent.address},{second.address}",
                [("grpc.lb_policy_name", "round_robin"), ("grpc.enable_http_proxy", 0)],
            ) as channel,
        ):
            stack.stub = AgentServiceStub(channel)
            yield stack

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacks, "agent_process", replica_process)
        patch.setattr(stacks, "running_stack", two_replicas)
        yield


@pytest.fixture(autouse=True)
def sql_on_postgres(request, monkeypatch):
    from tests.support.servers import sql

    def in_cluster(stack, statement, *values):
        url = stack.agent.environment["WORKCELL_DATABASE_URL"]
        return sql(url, statement.replace("?", "%s"), *values)

    def database_bytes(stack):
        tables = in_cluster(stack, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        rows = [row for (name,) in tables for row in in_cluster(stack, f"TABLE {name}")]
        return b"".join(v if isinstance(v, bytes) else str(v).encode() for r in rows for v in r)

    monkeypatch.setattr(request.module, "sql", in_cluster, raising=False)
    monkeypatch.setattr(request.module, "database_bytes", database_bytes, raising=False)
