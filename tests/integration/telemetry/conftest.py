from types import SimpleNamespace

import pytest

from tests.integration.frontends.support import open_frontend
from tests.integration.telemetry.support import Collector, Receiver
from tests.support.sandboxes import private_service


@pytest.fixture(scope="session")
async def collector():
    async with Collector().running() as running:
        yield running


@pytest.fixture(scope="session")
async def observed(stack, collector, tmp_path_factory):
    """Both services with all telemetry on: one sends spans over gRPC, and the other over HTTP."""
    folder = tmp_path_factory.mktemp("observed")
    async with (
        private_service(
            folder,
            WORKCELL_SANDBOX_METRICS_ADDRESS="127.0.0.1:0",
            WORKCELL_POOL_SIZE=1,
            **collector.variables("http/protobuf"),
        ) as (sandbox, _),
        open_frontend(
            SimpleNamespace(model=stack.model, sandbox=sandbox),
            folder,
            WORKCELL_MODEL_RETRY_SECONDS=0.01,
            WORKCELL_MAX_RUNNING_TASKS=1,
            WORKCELL_MAX_QUEUED_TASKS=1,
            **collector.variables("grpc"),
        ) as frontend,
    ):
        yield frontend


@pytest.fixture
async def receiver():
    async with Receiver().running() as running:
        yield running
