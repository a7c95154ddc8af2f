"""`workcell run` keeps its checkpoints between runs, which must not keep those of branches."""

import pytest

from tests.integration.branches.support import CHECK, ENDLESS, FILES, SOLVES, propose
from tests.support import command
from tests.support.folders import write
from tests.support.services import clean_environment
from tests.support.stack import docker

pytestmark = pytest.mark.slow


async def test_a_run_leaves_no_checkpoint_of_its_branches(stack, tmp_path):
    data_dir, goal = tmp_path / "data", stack.script([propose(stack, SOLVES, *[[ENDLESS]] * 4)])
    variables = {"WORKCELL_DATA_DIR": data_dir, "WORKCELL_MODEL_BASE_URL": stack.model.base_url}
    ended = await command.run(
        *(command.WORKCELL, "run", goal, "--check", CHECK, "--branches", "5", "--no-setup"),
        cwd=write(tmp_path / "project", FILES),
        env=clean_environment(**variables),
    )

    label = f"label=workcell.data-dir={data_dir}/private-cache/checkpoints"
    if layers := (await docker("volume", "ls", "--quiet", "--filter", label)).split():
        await docker("volume", "rm", *layers)
    assert ended.code == 0, ended
    assert not layers
