"""`workcell run` starts private services each time, and still finds the last run's setup."""

import asyncio

import pytest

from tests.integration.setup_cache.support import CHECK, FIX, INSTALL
from tests.support import command
from tests.support.folders import commit, repository
from tests.support.services import clean_environment
from tests.support.stack import DONE, remove_from_engine

pytestmark = pytest.mark.slow


@pytest.fixture
async def run(stack, tmp_path):
    folder = repository(tmp_path / "project", {"requirements": "one\n", "source": "broken\n"})
    data_dir = tmp_path / "data"

    async def run(*options, **variables):
        defaults = {"WORKCELL_DATA_DIR": data_dir, "WORKCELL_MODEL_BASE_URL": stack.model.base_url}
        ended = await command.run(
            *(command.WORKCELL, "run", stack.script([FIX, DONE]), "--check", CHECK),
            *("--setup", INSTALL, *options),
            cwd=folder,
            env=clean_environment(**defaults | variables),
        )
        assert ended.code == 0 and "Succeeded, verified" in ended.out, ended
        return ended.out.count("Set-up: cp"), ended.out.count("Set-up: from the cache")

    yield run
    await remove_from_engine(data_dir / "private-cache/checkpoints")


async def test_later_runs_start_from_the_first_ones_set_up(run, tmp_path):
    assert await run() == (1, 1)
    commit(tmp_path / "project", "Later", {"source": "still broken\n"})

    assert await asyncio.gather(run(), run()) == [(0, 2), (0, 2)]
    assert await run("--no-setup-cache") == (2, 0)
