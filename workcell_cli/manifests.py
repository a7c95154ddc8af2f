"""The set-up commands that a project's manifests imply."""

import json
import shlex
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

_REQUIREMENTS = [
    *("requirements.txt", "requirements-dev.txt", "requirements_dev.txt", "dev-requirements.txt"),
    *("requirements-test.txt", "test-requirements.txt"),
]
_TEST_GROUPS = ("test", "tests", "testing", "dev")
# The default image has none of these toolchains.
_OTHER_LANGUAGES = {"go.mod": "go mod download", "Cargo.toml": "cargo fetch"}


def implied_setup(folder: Path, *, own_image: bool) -> list[str]:
    commands = []
    for propose in (_python, _node):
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
    # Editable, so that checks import the patched code. An application is no package to install.
    if (
        (folder / "setup.py").is_file()
        or "build-system" in manifest
        or (project and (folder / "src").is_dir())
    ):
        wanted += ["-e", f".[{extra}]" if extra else "."]
        if _uses_tags(manifest):  # for its version; git's data is not uploaded
            prefix = "SETUPTOOLS_SCM_PRETEND_VERSION=0.0.0 "
    else:
        wanted += [*project.get("dependencies", []), *extras.get(extra or "", [])]
    group: list[Any] = next((groups[name] for name in _TEST_GROUPS if name in groups), [])
    wanted += [each for each in group if isinstance(each, str)]
    return [f"{prefix}pip install {shlex.join(wanted)}"] if wanted else []


def _uses_tags(manifest: dict[str, Any]) -> bool:
    requires = " ".join(manifest.get("build-system", {}).get("requires", []))
    return "scm" in requires or "hatch-vcs" in requires


def _node(folder: Path) -> list[str]:
    manifest = json.loads(_read(folder / "package.json") or "{}")
    if not any(manifest.get(key) for key in ("dependencies", "devDependencies", "workspaces")):
        return []
    locked = (folder / "package-lock.json").is_file()
    return ["npm ci" if locked else "npm install --no-package-lock"]
