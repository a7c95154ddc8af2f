import json

import pytest

from tests.doors.support import open_door
from tests.tenants.support import Operator

LIMITS = {
    "*": {"requests_per_second": 1000},
    "hasty": {"requests_per_second": 0.001},
    "paced": {"requests_per_second": 2},
    "watchful": {"open_calls": 1},
    "busy": {"running_tasks": 2},
    "hoarder": {"stored_bytes": 1_500_000},
    "talker": {"stored_bytes": 100_000},
    "spender": {"daily_usd": 1},
    "unpriced": {"daily_unpriced_tokens": 1000},
}


@pytest.fixture(scope="session")
async def tenancy(stack, tmp_path_factory):
    """An agent service with its HTTP port, whose tokens the shared sandbox service reads too."""
    async with open_door(
        stack,
        tmp_path_factory.mktemp("tenancy"),
        WORKCELL_TENANT_LIMITS=json.dumps(LIMITS),
        WORKCELL_TOKENS_PATH=stack.sandbox.data_dir / "tenant-tokens.json",
        WORKCELL_MAX_UPLOAD_BYTES=3_000_000,
    ) as door:
        yield door
        assert '"level": "error"' not in door.agent.log()


@pytest.fixture(scope="session")
def operator(tenancy):
    return Operator(tenancy.stack)
