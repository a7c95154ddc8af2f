"""The setup commands that a project's manifests imply."""

import json
import shlex
import tomllib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

_REQUIREMENTS = [
    *("requirements.txt", "requirements-dev.txt", "requirements_dev.txt", "dev-requirements.txt"),
    *("requirements-test.txt", "test-requirements.txt"),
]
_TEST_GROUPS = ("test", "tests", "testing", "dev")
_DECLARED = "/tmp/declared.txt"
# The lists are read in the sandbox, so that a dependency which the patch declares is installed.
# pip's copy of the TOML parser is there in any version of Python.
_PRINT_LISTS = (
    "import sys, functools, pip._vendor.tomli as toml; "
    'top = toml.loads(open("pyproject.toml", encoding="utf-8-sig").read()); '
    "[print(each) for key in sys.argv[1:] for each in "
    'functools.reduce(lambda table, name: table.get(name, {}), key.split("."), top) '
    "if isinstance(each, str)]"
)
# The default image has none of these toolchains.
_OTHER_LANGUAGES = {"go.mod": "go mod download", "Cargo.toml": "cargo fetch"}


def implied_setup(folder: Path, *, own_image: bool) -> list[str]:
    commands = []
    for propose in (_python, partial(_node, own_image=own_image)):
        # A manifest that its own tools could not read implies nothing.
        with suppress(OSError, ValueError, TypeError, AttributeError):
            commands += propose(folder)
    if own_image:
        commands += [run for name, run in _OTHER_LANGUAGES.items() if (folder / name).is_file()]
    return commands


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig") if path.is_file() else ""


def _python(folder: Path) -> list[str]:
    manifest = tomllib.loads(_read(folder / "pyproject.toml"))
    project = manifest.get("project", {})
    extras: dict[str, Any] = project.get("optional-dependencies", {})
    extra = next((name for name in _TEST_GROUPS if name in extras), None)
    groups = manifest.get("dependency-groups", {})
    wanted = [word for name in _REQUIREMENTS if (folder / name).is_file() for word in ("-r", name)]
    prefix = ""
    lists = []
    # Editable, so that the agent's own runs import its code. An application is no package.
    if (
        (folder / "setup.py").is_file()
        or "build-system" in manifest
        or (project and (folder / "src").is_dir())
    ):
        wanted += ["-e", f".[{extra}]" if extra else "."]
        if _uses_tags(manifest):  # for its version; git's data is not uploaded
            prefix = "SETUPTOOLS_SCM_PRETEND_VERSION=0.0.0 "
    elif project:
        lists += [
            "project.dependencies",
            *([f"project.optional-dependencies.{extra}"] * bool(extra)),
        ]
    lists += [f"dependency-groups.{name}" for name in _TEST_GROUPS if name in groups][:1]
    if not lists:
        return [f"{prefix}pip install {shlex.join(wanted)}"] if wanted else []
    return [
        f"python3 -c {shlex.quote(_PRINT_LISTS)} {' '.join(lists)} >{_DECLARED}",
        f"{prefix}pip install {shlex.join([*wanted, '-r', _DECLARED])}",
    ]


def _uses_tags(manifest: dict[str, Any]) -> bool:
    requires = " ".join(manifest.get("build-system", {}).get("requires", []))
    return "scm" in requires or "hatch-vcs" in requires


def _node(folder: Path, *, own_image: bool) -> list[str]:
    manifest = json.loads(_read(folder / "package.json") or "{}")
    needs = any(manifest.get(key) for key in ("dependencies", "devDependencies", "workspaces"))
    # A patch may declare the first dependency, but the user's own image may lack npm.
    if not needs and (own_image or not manifest):
        return []
    locked = (folder / "package-lock.json").is_file()
    return ["npm ci" if locked else "npm install --no-package-lock"]
