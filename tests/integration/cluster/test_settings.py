"""What happens with no cluster, or with half of one's settings. These need no servers."""

import socket

import pytest

from agent_service.main import main
from tests.support.stack import DONE, another_agent, refusal
from workcell.errors import FailedPreconditionError

PASSWORD = "the-databases-password"
ONLY_SHARED_SERVICES = {
    "WORKCELL_DATABASE_URL": "",
    "WORKCELL_TEMPORAL_ADDRESS": "",
    "WORKCELL_SANDBOX_SERVICES": "127.0.0.1:50052",
}


@pytest.fixture
def variables():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        yield {
            "WORKCELL_DATABASE_URL": f"postgresql://workcell:{PASSWORD}@{address}/workcell",
            "WORKCELL_TEMPORAL_ADDRESS": address,
            "WORKCELL_TOKEN": "a-token-for-tests",
            "WORKCELL_SECRET_KEY": "a-key-for-tests",
        }


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"WORKCELL_DATABASE_URL": ""}, "needs both"),
        ({"WORKCELL_TEMPORAL_ADDRESS": ""}, "needs both"),
        (ONLY_SHARED_SERVICES, "is for a cluster"),
        ({"WORKCELL_TOKEN": ""}, "none is generated"),
        ({"WORKCELL_SECRET_KEY": ""}, "none is generated"),
        ({"WORKCELL_TEMPORAL_ADDRESS": "temporal.example.com:7233"}, "can't reach this one's"),
        ({"WORKCELL_DATABASE_URL": f"mysql://u:{PASSWORD}@127.0.0.1/db"}, "must look like"),
        ({"WORKCELL_DATABASE_URL": f"postgres://u:{PASSWORD}%zz@127.0.0.1/db"}, "must look like"),
    ],
)
def test_half_a_cluster_is_refused(monkeypatch, capsys, tmp_path, variables, change, said):
    own = {"WORKCELL_DATA_DIR": str(tmp_path), "WORKCELL_ENV_FILE": "/dev/null"}
    for name, value in (own | variables | change).items():
        monkeypatch.setenv(name, value)

    assert main(["--listen", "127.0.0.1:0"]) == 2
    error = capsys.readouterr().err
    assert said in error and PASSWORD not in error and error.count("\n") == 1


async def test_a_database_that_is_away_is_named_without_its_password(stack, tmp_path, variables):
    with pytest.raises(
        AssertionError, match="error: Can't open the database workcell at"
    ) as caught:
        async with another_agent(stack, tmp_path, **variables):
            pass

    assert PASSWORD not in str(caught.value)


async def test_a_private_instance_stays_out_of_the_cluster(stack, tmp_path, variables):
    del variables["WORKCELL_TOKEN"]
    async with another_agent(stack, tmp_path, "--ephemeral", **variables) as private:
        (await private.run([DONE])).assert_succeeded()
        for method in ("CreateSchedule", "ListSchedules", "DeleteSchedule"):
            error = await refusal(private.rpc(method))
            assert isinstance(error, FailedPreconditionError) and "need a cluster" in error.message
