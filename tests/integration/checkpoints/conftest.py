import json
import secrets

import pytest

from tests.integration.checkpoints.support import ROOT_ALLOWED, leftovers
from tests.support.platforms import PLATFORM
from tests.support.sandboxes import MIB, Stub, private_service

LIMITS = {
    "small": {"checkpoints": 2, "checkpoint_bytes": 12 * MIB},
    "frugal": {"checkpoint_bytes": 12 * MIB},
    "thrifty": {"checkpoint_bytes": 12 * MIB},
    "cramped": {"sandboxes": 1, "paused_sandboxes": 2, "sandbox_disk_bytes": 16 * MIB},
    "cramped-too": {"sandbox_disk_bytes": 16 * MIB},
}


async def _service(folder, **variables):
    variables |= ROOT_ALLOWED | {"WORKCELL_TENANT_LIMITS": json.dumps(LIMITS)}
    async with private_service(folder, **variables) as started:
        yield started
    assert leftovers(started[0]) == []
    assert '"level": "error"' not in started[0].log()


@pytest.fixture(scope="session")
async def with_overlays(tmp_path_factory):
    async for started in _service(tmp_path_factory.mktemp("overlays")):
        yield started


@pytest.fixture(scope="session")
async def with_archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    async for started in _service(folder, WORKCELL_CHECKPOINT_OVERLAYS=0):
        yield started


@pytest.fixture(params=["overlays", "archives"] if PLATFORM.has_overlays else ["archives"])
def either(request, with_overlays, with_archives):
    """A service and its operator's stub, for each way of keeping a checkpoint."""
    return with_overlays if request.param == "overlays" else with_archives


@pytest.fixture
def stub(with_overlays):
    """Of a tenant that has nothing yet."""
    return Stub(with_overlays[1].channel, secrets.token_hex(4))
