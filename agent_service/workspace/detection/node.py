"""The setup of a JavaScript project: npm, pnpm or Yarn. Each installs its workspaces itself."""

import re
from typing import Any

from agent_service.workspace.detection.project import Project, lookup
from agent_service.workspace.detection.versions import Version, newest_of, parse, satisfies

MAX_WORKFLOWS = 32

# In the order of preference: long-term releases first.
_NODE_LINES = (24, 22, 20, 26, 18, 16, 14, 12, 25, 23, 21, 19)
_LTS_NAMES = {"erbium": 12, "fermium": 14, "gallium": 16, "hydrogen": 18, "iron": 20}
_LTS_NAMES |= {"jod": 22, "krypton": 24}
_MANAGERS_FILES = {
    "package-lock.json": "npm",
    "npm-shrinkwrap.json": "npm",
    "pnpm-lock.yaml": "pnpm",
    "yarn.lock": "yarn",
    "pnpm-workspace.yaml": "pnpm",
    ".yarnrc.yml": "yarn",
}
_DECLARED = re.compile(r"(npm|pnpm|yarn)@(\d{1,4}\.\d{1,4}\.\d{1,4}(?:-[\w.]{1,40})?)", re.ASCII)
# By the lock file's version: the major versions that read it.
_PNPM_FOR_LOCK = {"5.3": (6,), "5.4": (7,), "6.0": (8,), "6.1": (8,)}
_RECENT_PNPM = (10, 9, 11, 12)
_BERRY_FOR_LOCK = {"4": "2", "5": "3", "6": "3"}
_INSTALL = "npm install --global --prefix ~/.local --no-audit --no-fund"
_WORKFLOW = re.compile(r"\.github/workflows/[^/]+\.ya?ml")
# With options only, so it installs the project and not some tool.
_NPM_INSTALL = re.compile(r"\bnpm (?:ci|install|i)((?: +--[\w=-]+)*) *(?:$|&&|;)")
_PEER_OPTIONS = ("--legacy-peer-deps", "--force")
# Yarn 2 and later ignore the usual variables.
_BERRY_PROXY = (
    'yarn config set --home httpProxy "$HTTP_PROXY" && '
    'yarn config set --home httpsProxy "$HTTPS_PROXY"'
)


def detect(project: Project) -> None:
    manifest = project.json("package.json")
    if not manifest or not _provide_node(project, manifest):
        return
    manager, version = _manager(project, manifest)
    if manager == "pnpm":
        _pnpm(project, manifest, version)
    elif manager == "yarn":
        _yarn(project, version)
    else:
        project.choice.installers += [f"{_INSTALL} npm@{version}"] if version else []
        is_locked = project.lock("package.json", "package-lock.json", "npm-shrinkwrap.json")
        install = "ci" if is_locked else "install --no-package-lock"
        project.run(f"npm {install}{_peer_option(project)} --no-audit")
    project.put_on_path("node_modules/.bin")


def _provide_node(project: Project, manifest: dict[str, Any]) -> bool:
    """Only the major version counts, since conda-forge lacks many of Node's minor releases."""
    own = parse(project.programs.get("node", ""))
    wanted = lookup(manifest, "engines.node", str)
    if lookup(manifest, "devEngines.runtime.name", str) == "node":
        wanted = lookup(manifest, "devEngines.runtime.version", str) or wanted
    pin = _pinned_node(project, manifest)
    lines = [(line,) for line in _NODE_LINES if satisfies(newest_of((line,)), wanted)]
    line = pin or next(iter(lines), parse(wanted)) or _NODE_LINES
    suits = satisfies(own, wanted) and (not pin or own[:1] == pin[:1])
    return project.provide("npm", f"nodejs={line[0]}", suits=suits)


def _pinned_node(project: Project, manifest: dict[str, Any]) -> Version:
    pins = [
        *(project.find(name, r"^[ \t]*([^#\s]+)") for name in (".nvmrc", ".node-version")),
        project.pinned("nodejs", "node"),
        lookup(manifest, "volta.node", str),
    ]
    pin = next(filter(None, pins), "").lower()
    if pin.startswith("lts/"):
        return (_LTS_NAMES[name],) if (name := pin.removeprefix("lts/")) in _LTS_NAMES else ()
    return parse(pin)


def _manager(project: Project, manifest: dict[str, Any]) -> tuple[str, str]:
    """With its version, if the project names one."""
    if declared := _DECLARED.match(lookup(manifest, "packageManager", str)):
        return declared[1], declared[2]
    named = lookup(manifest, "devEngines.packageManager.name", str)
    if named in _MANAGERS_FILES.values():
        exact = lookup(manifest, "devEngines.packageManager.version", str)
        return named, declared[2] if (declared := _DECLARED.fullmatch(f"{named}@{exact}")) else ""
    return _MANAGERS_FILES.get(project.first(*_MANAGERS_FILES), "npm"), ""


def _peer_option(project: Project) -> str:
    """npm refuses conflicting peer dependencies, which many projects overlook only in their CI."""
    workflows = sorted(filter(_WORKFLOW.fullmatch, project.tree.paths))[:MAX_WORKFLOWS]
    installs = [
        options.split()
        for path in workflows
        for line in project.text(path).splitlines()
        for options in _NPM_INSTALL.findall(line.partition("#")[0])
    ]
    for option in _PEER_OPTIONS:
        if installs and all(option in options for options in installs):
            return f" {option}"
    return ""


def _pnpm(project: Project, manifest: dict[str, Any], version: str) -> None:
    if version or "pnpm" not in project.programs:
        lock = project.find("pnpm-lock.yaml", r"^lockfileVersion: ['\"]?([\d.]+)")
        majors = _PNPM_FOR_LOCK.get(lock, _RECENT_PNPM)
        wanted = lookup(manifest, "engines.pnpm", str)
        major = next((each for each in majors if satisfies(newest_of((each,)), wanted)), majors[0])
        project.choice.installers.append(f"{_INSTALL} pnpm@{version or major}")
    # The home is another volume, so pnpm would put its store in the workspace, where linters look.
    project.choice.installers.append("pnpm config set store-dir ~/.cache/pnpm-store")
    is_locked = project.lock("package.json", "pnpm-lock.yaml")
    project.run(f"pnpm install {'--frozen-lockfile' if is_locked else '--no-frozen-lockfile'}")


def _yarn(project: Project, version: str) -> None:
    is_locked = project.lock("package.json", "yarn.lock")
    berry_lock = project.find("yarn.lock", r"^__metadata:\n +version: (\d+)")
    is_berry = berry_lock or (not is_locked and project.first(".yarnrc.yml"))
    if parse(version) < (2,) if version else not is_berry:
        if version or "yarn" not in project.programs:
            project.choice.installers.append(f"{_INSTALL} yarn@{version or 1}")
        project.run(f"yarn install --non-interactive{' --frozen-lockfile' if is_locked else ''}")
        return
    # Any release hands over to the one that the project has committed.
    if not version or project.find(".yarnrc.yml", "^(yarnPath):"):
        version = _BERRY_FOR_LOCK.get(berry_lock, "4")
    project.choice.installers += [f"{_INSTALL} @yarnpkg/cli-dist@{version}", _BERRY_PROXY]
    project.run(f"yarn install{' --immutable' if is_locked else ''}")
