import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.images"]

# Seeded, and with no deadline: a property test must not depend on luck or on the machine's load.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def blocking_report(tmp_path_factory):
    from tests.support.services import ServiceProcess

    ServiceProcess.blocking_report = tmp_path_factory.mktemp("blocking") / "report.txt"
    ServiceProcess.blocking_report.touch()
    return ServiceProcess.blocking_report


@pytest.fixture(autouse=True)
def no_blocking_calls(blocking_report):
    """Fails a test during which a service blocked its event loop."""
    yield
    if report := blocking_report.read_text():
        blocking_report.write_text("")
        pytest.fail(report, pytrace=False)


@pytest.fixture(scope="session")
async def stack(tmp_path_factory):
    """Both services and a scripted model, shared by every test that does not stop them."""
    from tests.support.stack import running_stack

    # The gate refuses private addresses, and the servers that tests start are on loopback.
    variables = {"WORKCELL_EGRESS_PRIVATE_ADDRESSES": "127.0.0.1/32"}
    async with running_stack(tmp_path_factory.mktemp("stack"), variables) as running:
        yield running


@pytest.fixture(scope="session")
async def frontend(stack, tmp_path_factory):
    """An agent service with its HTTP port and tenants, on the shared sandbox service and model."""
    from tests.integration.frontends.support import VARIABLES, open_frontend

    tokens = {"WORKCELL_TOKENS_PATH": stack.sandbox.data_dir / "tenant-tokens.json"}
    async with open_frontend(
        stack, tmp_path_factory.mktemp("frontend"), **VARIABLES | tokens
    ) as opened:
        yield opened
        assert '"level": "error"' not in opened.agent.log()


@pytest.fixture(scope="session")
def mirror_settings():
    from tests.support.mirror import mirror_variables

    return mirror_variables()


@pytest.fixture(scope="session")
async def browser():
    from tests.support.browser import chromium

    async with chromium() as running:
        yield running


@pytest.fixture(scope="session")
async def postgres():
    from tests.support.servers import PostgresServer

    async with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
async def temporal():
    from tests.support.servers import TemporalServer

    async with TemporalServer() as server:
        yield server
