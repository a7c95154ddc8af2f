"""`make test-install`: the package works outside the checkout, with only what it declares."""

import shutil
import sys

import pytest

from tests.support import command
from tests.support.folders import git, repository
from tests.support.services import ROOT, clean_environment
from workcell.testing import ScriptedModel

INSTALL_SECONDS = 900
UV = ROOT / ".tools/uv/bin/uv"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(INSTALL_SECONDS)]


async def succeed(*arguments, **options):
    ended = await command.run(*arguments, seconds=INSTALL_SECONDS, **options)
    assert ended.code == 0, ended.out + ended.err
    return ended


async def wheel(folder):
    await succeed(UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


async def git_url(folder):
    """Of the files as they are now, committed or not."""
    names = (
        git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").decode().splitlines()
    )
    files = {name: (ROOT / name).read_bytes() for name in names if (ROOT / name).is_file()}
    return f"git+{repository(folder, files).as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
async def test_workcell_run_does_the_job(source, tmp_path):
    venv = tmp_path / "venv"
    await succeed(UV, "venv", "--python", sys.executable, venv)
    await succeed(UV, "pip", "install", "--python", venv, await source(tmp_path / "source"))
    project = shutil.copytree(ROOT / "examples/demo/project", tmp_path / "project")

    async with ScriptedModel.from_file(ROOT / "examples/demo/script.json") as model:
        environment = clean_environment(
            WORKCELL_MODEL_BASE_URL=model.base_url,
            WORKCELL_DATA_DIR=tmp_path / "data",
            WORKCELL_SANDBOX_IMAGE="",
            WORKCELL_TOOLBOX_IMAGE="",
        )
        arguments = ("run", "Fix the failing test", "--check", "pytest", "--apply")
        await succeed(venv / "bin/workcell", *arguments, cwd=project, env=environment)
    assert "divmod" in (project / "bill.py").read_text()
