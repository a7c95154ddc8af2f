"""The setup of a Python project: uv, Poetry, PDM or pip."""

import re
import shlex
from collections.abc import Container, Iterator
from typing import Any

from agent_service.workspace.detection.project import Project, lookup
from agent_service.workspace.detection.versions import dotted, newest_of, parse, satisfies

Manifest = dict[str, Any]

# In the order of preference.
_PYTHON_LINES = [(3, minor) for minor in (12, 13, 14, 11, 10, 9, 8, 7, 15)]
# A project commits the second where it leaves the first to each developer.
_VERSION_FILES = (".python-version", ".python-version-default")
_TEST_GROUPS = ("test", "tests", "testing", "dev")
_REQUIREMENTS = [
    *("requirements.txt", "requirements-dev.txt", "requirements_dev.txt", "dev-requirements.txt"),
    *("requirements-test.txt", "requirements_test.txt", "test-requirements.txt"),
]
_NESTED_REQUIREMENTS = [
    *(f"requirements/{name}.txt" for name in _TEST_GROUPS),
    "tests/requirements.txt",
]
_LOCKS = {"uv.lock": "uv", "poetry.lock": "poetry", "pdm.lock": "pdm"}
# Tables that pip would ignore.
_OWN_TABLES = {
    "uv": ("workspace", "sources", "dev-dependencies"),
    "poetry": ("dependencies", "dev-dependencies", "group"),
    "pdm": ("dev-dependencies",),
}
_VERSION_FROM_TAGS = re.compile("scm|hatch-vcs|pdm-backend")
_VERSION_WITHOUT_TAGS = (
    "git describe --tags >/dev/null 2>&1 || "
    "export SETUPTOOLS_SCM_PRETEND_VERSION=0.0.0 PDM_BUILD_SCM_VERSION=0.0.0; "
)
# A distribution's Python refuses pip (PEP 668), to protect a system that here is thrown away.
_ALLOW_PIP = "pip config set --user global.break-system-packages true"
# The image's own pytest would not see what the environment holds.
_ADD_PYTEST = "test -x .venv/bin/pytest || pip --python .venv install pytest"


def detect(project: Project) -> None:
    manifest = project.toml("pyproject.toml")
    manager = _manager(project, manifest)
    if manifest:
        project.lock("pyproject.toml", *_LOCKS)
    command = {"uv": _uv, "poetry": _poetry, "pdm": _pdm, "pip": _pip}[manager](project, manifest)
    if not (command or manifest.get("project") or project.first(*_VERSION_FILES)):
        return
    if not _provide_python(project, manifest, manager) or not command:
        return
    if "managed_python" in project.programs:
        project.choice.installers.append(_ALLOW_PIP)
    requires = f"{lookup(manifest, 'build-system.requires', list)} {project.text('setup.py')}"
    project.run(_VERSION_WITHOUT_TAGS * bool(_VERSION_FROM_TAGS.search(requires)) + command)
    if manager != "pip":
        _install_manager(project, manifest, manager)
        if "pytest" in project.programs and project.may_add_toolchains:
            project.run(_ADD_PYTEST)
        project.put_on_path(".venv/bin")


def _manager(project: Project, manifest: Manifest) -> str:
    if manifest and (lock := project.first(*_LOCKS)):
        return _LOCKS[lock]
    for manager, tables in _OWN_TABLES.items():
        if lookup(manifest, f"tool.{manager}", dict).keys() & tables:
            return manager
    return "pip"


def _install_manager(project: Project, manifest: Manifest, manager: str) -> None:
    wanted = lookup(manifest, "tool.uv.required-version", str) if manager == "uv" else ""
    if wanted or manager not in project.programs:
        # With the dependencies that PDM was released with, since newer ones have broken it.
        name = "pdm[locked]" if manager == "pdm" else manager
        requirement = f"{name}{'==' * wanted[:1].isdigit()}{wanted}"
        project.choice.installers.append(f"pip install {shlex.quote(requirement)}")


def _provide_python(project: Project, manifest: Manifest, manager: str) -> bool:
    own = parse(project.programs.get("python3", ""))
    wanted = (
        lookup(manifest, "project.requires-python", str)
        or lookup(manifest, "tool.poetry.dependencies.python", str)
        or project.find("setup.cfg", r"^python_requires *= *(.+)")
        or project.find("setup.py", r"""python_requires *= *['"]([^'"\n]+)""")
    )
    version_file = project.first(*_VERSION_FILES)
    pinned = project.find(version_file, r"^[ \t]*([^#\s]+)") or project.pinned("python")
    # uv insists on the very version, and would download it.
    pin = parse(pinned)[: 3 if manager == "uv" else 2] if re.match(r"3\.\d", pinned) else ()
    lines = (line for line in _PYTHON_LINES if satisfies(newest_of(line), wanted, pad=True))
    version = pin or next(lines, parse(wanted)) or _PYTHON_LINES[0]
    suits = satisfies(own, wanted, pad=True) and own[: len(pin)] == pin
    return project.provide("pip", f"python={dotted(version)}", "pytest", suits=suits)


def _uv(project: Project, manifest: Manifest) -> str:
    words = ["uv", "sync"]
    if project.must_be_current("uv.lock"):
        words.append("--locked")
    if "workspace" in lookup(manifest, "tool.uv", dict):
        words.append("--all-packages")
    if extra := _for_tests(lookup(manifest, "project.optional-dependencies", dict)):
        words += ["--extra", extra]
    if group := _for_tests(lookup(manifest, "dependency-groups", dict)):
        words += ["--group", group]
    return " ".join(words)


def _poetry(project: Project, manifest: Manifest) -> str:
    words = ["POETRY_VIRTUALENVS_IN_PROJECT=true", "poetry", "install", "--no-interaction"]
    poetry = lookup(manifest, "tool.poetry", dict)
    extras = lookup(manifest, "project.optional-dependencies", dict) | lookup(
        poetry, "extras", dict
    )
    if extra := _for_tests(extras):
        words += ["--extras", extra]
    if group := _for_tests(lookup(poetry, "group", dict)):
        words += ["--with", group]
    # Poetry 2 fails on an application that has no package of the project's name.
    name = lookup(manifest, "project.name", str) or lookup(poetry, "name", str)
    module = re.sub(r"[-_.]+", "_", name).lower()
    places = (module, f"src/{module}")
    if "packages" not in poetry and not any(
        project.tree.has_folder(place) or project.tree.has(f"{place}.py") for place in places
    ):
        words.append("--no-root")
    return " ".join(words)


def _pdm(project: Project, manifest: Manifest) -> str:
    """With a lock file it installs the groups that are locked, and would refuse any other."""
    extra = _for_tests(lookup(manifest, "project.optional-dependencies", dict))
    group = f" --group {extra}" if extra and not project.first("pdm.lock") else ""
    check = " --check" * project.must_be_current("pdm.lock")
    return f"python3 -m venv .venv && pdm install{check}{group}"


def _pip(project: Project, manifest: Manifest) -> str:
    files = [*filter(project.tree.has, _REQUIREMENTS), project.first(*_NESTED_REQUIREMENTS)]
    words = [word for name in files if name for word in ("-r", name)]
    extras = lookup(manifest, "project.optional-dependencies", dict)
    listed = []
    # Editable, so that the agent's own runs import its code. An application is no package.
    if (
        project.first("setup.py")
        or "build-system" in manifest
        or ("project" in manifest and project.tree.has_folder("src"))
    ):
        extra = _for_tests(extras or _setuptools_extras(project))
        words += ["-e", f".[{extra}]" if extra else "."]
    else:
        listed += lookup(manifest, "project.dependencies", list)
        listed += lookup(extras, _for_tests(extras), list)
    groups = lookup(manifest, "dependency-groups", dict)
    listed += _group(groups, _for_tests(groups))
    words += [each for each in listed if isinstance(each, str) and re.match(r"\w", each)]
    return f"pip install {shlex.join(words)}" if words else ""


def _for_tests(names: Container[str]) -> str:
    return next((name for name in _TEST_GROUPS if name in names), "")


def _setuptools_extras(project: Project) -> list[str]:
    """A guess, which does no harm: pip only warns of an extra that does not exist."""
    text = "".join(
        project.text(name).partition("extras_require")[2] for name in ("setup.cfg", "setup.py")
    )
    return re.findall(rf"""\b({"|".join(_TEST_GROUPS)})['"]? ?[:=]""", text)


def _group(groups: Manifest, name: str) -> Iterator[object]:
    """Its entries, and those of the groups that it includes."""
    waiting, unread = [name], dict(groups)
    while waiting:
        entries = unread.pop(waiting.pop(), None)
        for entry in entries if isinstance(entries, list) else ():
            waiting.append(lookup(entry, "include-group", str))
            yield entry
