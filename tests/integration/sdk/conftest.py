import json
import os
import shutil

import pytest

from tests.integration.sdk.support import SDK, succeed
from tests.support.services import TOKEN
from tests.support.stack import running_stack


@pytest.fixture(autouse=True)
def no_own_settings(monkeypatch):
    monkeypatch.setenv("WORKCELL_ENV_FILE", os.devnull)
    monkeypatch.setenv("WORKCELL_TOKEN", TOKEN)


@pytest.fixture(scope="session")
async def node_project(tmp_path_factory):
    """A project outside the checkout, with the packed TypeScript SDK installed, and its tests."""
    project = tmp_path_factory.mktemp("node-project")
    await succeed("npm", "pack", "--pack-destination", project, cwd=SDK)
    pinned = json.loads((SDK / "package.json").read_text())["devDependencies"]
    tools = [f"{name}@{pinned[name]}" for name in ("typescript", "@types/node", "zod")]
    (project / "package.json").write_text('{"type": "module", "private": true}')
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--engine-strict"]
    await succeed("npm", "install", *options, *project.glob("*.tgz"), *tools, cwd=project)
    shutil.copytree(SDK / "test", project / "test")
    await succeed("npx", "tsc", "--project", "test", "--noEmit", "false", cwd=project)
    return project


@pytest.fixture(scope="session")
async def online(tmp_path_factory, mirror_settings):
    """Services with the default image, which has a kernel and pytest, and a way to toolchains."""
    settings = mirror_settings | {"WORKCELL_SANDBOX_IMAGE": ""}
    async with running_stack(tmp_path_factory.mktemp("online"), settings) as stack:
        yield stack
