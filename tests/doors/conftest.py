import pytest

from tests.doors.support import ORIGIN, open_door


@pytest.fixture(scope="session")
async def door(stack, tmp_path_factory):
    """An agent service with its HTTP port, on the shared sandbox service and model."""
    variables = {"WORKCELL_HTTP_ORIGINS": ORIGIN, "WORKCELL_HTTP_KEEPALIVE_SECONDS": 0.2}
    async with open_door(stack, tmp_path_factory.mktemp("door"), **variables) as opened:
        yield opened
        assert '"level": "error"' not in opened.agent.log()
