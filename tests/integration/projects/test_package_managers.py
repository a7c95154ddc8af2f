"""Each package manager, as the public registries have it, sets up a small project."""

import pytest

from tests.integration.verification.support import assert_verdict, edit, package
from tests.support.stack import DONE, bash, call, workspace

pytestmark = pytest.mark.slow

TOOL = {
    "tool/package.json": package(name="tool", bin={"answer": "a.js"}, dependencies={"ms": "2.1.3"}),
    "tool/a.js": "#!/usr/bin/env node\nconsole.log(require('ms')('42ms'))\n",
}
APP = {"test_app.py": "def test(): import six\n"}
PROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\n'
PYTEST = "python -c 'import six, sys; assert \".venv\" in sys.prefix' && pytest -q && echo 42"


def monorepo(manager, wanted):
    manifest = package(
        private=True, packageManager=manager, workspaces=["tool"], dependencies={"tool": wanted}
    )
    return TOOL | {"package.json": manifest}


PROJECTS = {
    "pnpm": (
        monorepo("pnpm@10.28.0", "workspace:*") | {"pnpm-workspace.yaml": "packages: [tool]"},
        "test ! -e .pnpm-store && answer",
    ),
    "yarn": (monorepo("yarn@1.22.22", "1.0.0"), "yarn --silent answer"),
    "berry": (monorepo("yarn@4.5.0", "workspace:*"), "yarn answer"),
    "uv": (
        APP | {"pyproject.toml": PROJECT + '[tool.uv]\ndev-dependencies = ["six"]'},
        f"uv run true && {PYTEST}",
    ),
    "poetry": (
        APP | {"pyproject.toml": PROJECT + '[tool.poetry.group.test.dependencies]\nsix = "*"'},
        f"poetry run python -c 'import six' && {PYTEST}",
    ),
    "pdm": (
        APP | {"pyproject.toml": PROJECT + '[tool.pdm.dev-dependencies]\ntest = ["six"]'},
        f"pdm run python -c 'import six' && {PYTEST}",
    ),
}


@pytest.mark.parametrize("manager", PROJECTS)
async def test_the_project_runs_with_no_network_after_its_setup(online, manager):
    files, command = PROJECTS[manager]
    task = await online.run(
        [bash(command), DONE],
        workspace=workspace(files),
        detect_setup=True,
        setup_allowed_hosts=["*"],
    )

    result = task.assert_succeeded().result
    assert result.trace[0].output.endswith("42"), result.trace[0].output
    assert not result.patch.changed_files


UV_LOCK = """version = 1
requires-python = ">=3.11"

[[package]]
name = "app"
version = "1"
source = { virtual = "." }
"""
LOCKED = {
    "uv": (
        {"pyproject.toml": PROJECT, "uv.lock": UV_LOCK},
        edit("pyproject.toml", "[project]", '[project]\ndependencies = ["six"]'),
        "uv.lock",
    ),
    "pnpm, beside npm's lock file": (
        {
            "package.json": package(packageManager="pnpm@10.28.0"),
            "package-lock.json": "{}",
            "pnpm-lock.yaml": "lockfileVersion: '9.0'\nimporters:\n  .: {}\n",
        },
        edit("package.json", "{", '{"dependencies": {"ms": "2.1.3"},'),
        "pnpm-lock.yaml",
    ),
}


@pytest.mark.parametrize("manager", LOCKED)
async def test_a_new_dependency_is_verified_only_once_it_is_locked(online, manager):
    files, change, lock = LOCKED[manager]
    task = await online.run(
        [change, DONE, call("run_setup", update_lock_files=True), DONE],
        workspace=workspace(files),
        detect_setup=True,
        setup_allowed_hosts=["*"],
        checks=["true"],
        max_check_rounds=2,
    )

    assert lock in assert_verdict(task, "verified").patch.changed_files
