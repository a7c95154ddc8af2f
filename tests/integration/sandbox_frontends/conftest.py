import pytest

from tests.integration.frontends.support import open_frontend
from tests.integration.tenants.support import Operator
from tests.support.folders import write
from tests.support.stack import running_stack
from tests.support.web import serving


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """The port of a customer's own web site."""
    with serving(write(tmp_path_factory.mktemp("site"), {"index.html": "<body>"})) as server:
        yield server.server_port


@pytest.fixture(scope="package")
async def frontend(site, tmp_path_factory):
    """On the default image, which has a kernel. Tests may restart either service."""
    folder = tmp_path_factory.mktemp("sandbox-frontends")
    variables = {
        "WORKCELL_HTTP_ORIGINS": f"http://app.test:{site}",
        "WORKCELL_TOKENS_PATH": folder / "services/tenant-tokens.json",
        "WORKCELL_TENANT_LIMITS": '{"*": {"requests_per_second": 1000}, "few": {"open_calls": 1}}',
    }
    async with (
        running_stack(folder / "services", {"WORKCELL_SANDBOX_IMAGE": ""}) as stack,
        open_frontend(stack, folder / "agent", **variables) as opened,
    ):
        yield opened
        assert '"level": "error"' not in opened.agent.log()


@pytest.fixture(scope="package")
def operator(frontend):
    return Operator(frontend.stack)


@pytest.fixture
def http(frontend):
    return frontend.http


@pytest.fixture
async def box(http):
    """A sandbox's path."""
    path = f"/sandboxes/{(await http.post('/sandboxes')).json()['sandbox']['id']}"
    yield path
    await http.delete(path)
