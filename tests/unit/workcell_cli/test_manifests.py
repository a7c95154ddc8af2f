import re

import pytest

from tests.support.folders import write
from workcell_cli.manifests import implied_setup

APPLICATION = '\ufeff[project]\r\nname = "app"\r\ndependencies = ["httpx>=0.28"]\r\n'
LIBRARY = (
    '[build-system]\nrequires = ["hatchling"]\n[project.optional-dependencies]\ntest = ["x"]\n'
)
LIST = "/tmp/declared.txt"
NODE = '{"devDependencies": {"vitest": "3"}}'


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"app.py": ""}, []),
        ({"pyproject.toml": "[tool.ruff]\n"}, []),
        ({"pyproject.toml": "not toml", "package.json": "[]"}, []),
        ({"package.json": '{"name": "plain"}', "go.mod": ""}, ["npm install --no-package-lock"]),
        (
            {"requirements.txt": "six", "requirements-dev.txt": "pytest"},
            ["pip install -r requirements.txt -r requirements-dev.txt"],
        ),
        (
            {"pyproject.toml": APPLICATION},
            [f"project.dependencies >{LIST}", f"pip install -r {LIST}"],
        ),
        (
            {"pyproject.toml": APPLICATION + '[dependency-groups]\ndev = ["respx"]', "src/a": ""},
            [f"dependency-groups.dev >{LIST}", f"pip install -e . -r {LIST}"],
        ),
        ({"pyproject.toml": LIBRARY}, ["pip install -e '.[test]'"]),
        ({"package.json": NODE, "package-lock.json": ""}, ["npm ci"]),
        (
            {"setup.py": "", "package.json": NODE},
            ["pip install -e .", "npm install --no-package-lock"],
        ),
    ],
)
def test_the_setup_that_a_manifest_implies(tmp_path, files, expected):
    commands = implied_setup(write(tmp_path, files), own_image=False)

    assert [re.sub("^python3 -c '.*' ", "", command) for command in commands] == expected


def test_other_toolchains_need_an_image_of_the_users(tmp_path):
    assert implied_setup(write(tmp_path, {"go.mod": ""}), own_image=True) == ["go mod download"]
