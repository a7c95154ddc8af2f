import tempfile
from pathlib import Path

import pytest

from tests.support import command
from tests.support.folders import write
from tests.support.services import TOKEN, clean_environment
from tests.support.stack import remove_from_engine


class User:
    """Types `workcell` in a project's folder, with a data folder and a TMPDIR of their own."""

    def __init__(self, folder, environment):
        self.folder = folder
        self.environment = environment

    async def start(self, *arguments, env=None, **options):
        environment = self.environment | (env or {})
        return await command.start(
            command.WORKCELL, *arguments, env=environment, cwd=self.folder, **options
        )

    async def __call__(self, *arguments, stdin=b"", env=None):
        return await command.finish(await self.start(*arguments, env=env), stdin)

    def saved_patches(self):
        return list(Path(self.environment["WORKCELL_DATA_DIR"]).glob("patches/*"))

    def run_folders(self):
        return list(Path(self.environment["TMPDIR"]).glob("*workcell-run-*"))


@pytest.fixture
def model(stack):
    return stack.model


@pytest.fixture
def script(stack):
    return lambda *turns: stack.script(turns)


@pytest.fixture
def server(stack):
    return ("--server", stack.agent.address)


@pytest.fixture
async def user(model, tmp_path):
    with tempfile.TemporaryDirectory() as temp:  # short enough for a socket's path
        yield User(
            write(tmp_path / "project", {"answer.txt": "41\n"}),
            clean_environment(
                WORKCELL_DATA_DIR=tmp_path / "data",
                WORKCELL_MODEL_BASE_URL=model.base_url,
                WORKCELL_TOKEN=TOKEN,
                TMPDIR=temp,
            ),
        )
    await remove_from_engine(tmp_path / "data/private-cache/checkpoints")
