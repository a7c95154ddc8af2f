import pytest

from tests.integration.tenants.support import Operator
from tests.support import command
from tests.support.services import TOKEN, clean_environment


@pytest.fixture(scope="session")
def operator(frontend):
    return Operator(frontend.stack)


@pytest.fixture
async def ann(operator):
    return await operator.tenant()


@pytest.fixture
async def bob(operator):
    return await operator.tenant()


@pytest.fixture
def workcell(frontend, tmp_path):
    """Types a command, as the operator unless it is given a token."""

    def run(*arguments, token=TOKEN, after=()):
        environment = clean_environment(WORKCELL_DATA_DIR=tmp_path, WORKCELL_TOKEN=token)
        server = ("--server", frontend.agent.address)
        return command.run(command.WORKCELL, *arguments, *server, *after, env=environment)

    return run
