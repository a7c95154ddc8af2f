"""The commands that bring lock files up to date with the manifests that an agent has changed."""

import posixpath
import shlex
from urllib.parse import unquote

from agent_service.journal.metadata import Files
from agent_service.workspace.sandbox_client import SandboxHandle

MAX_LOCKED_MANIFESTS = 16
# By manifest: each lock file, and the command that updates only what the manifest now needs.
_LOCKS = {
    "package.json": {
        "package-lock.json": "npm install --package-lock-only --ignore-scripts --no-audit",
        "pnpm-lock.yaml": "pnpm install --lockfile-only --no-frozen-lockfile --ignore-scripts",
        ".yarnrc.yml": "yarn install --mode update-lockfile",
        "yarn.lock": "yarn install --ignore-scripts",
    },
    "pyproject.toml": {"uv.lock": "uv lock", "poetry.lock": "poetry lock", "pdm.lock": "pdm lock"},
    "Cargo.toml": {"Cargo.lock": "cargo update --workspace"},
    "go.mod": {"go.mod": "go mod tidy"},
    "Gemfile": {"Gemfile.lock": "bundle lock"},
}


async def lock_commands(sandbox: SandboxHandle, snapshot: str, files: Files) -> list[str]:
    changed, commands = sorted(map(unquote, files)), []
    manifests = [path for path in changed if posixpath.basename(path) in _LOCKS]
    for manifest in manifests[:MAX_LOCKED_MANIFESTS]:
        *folders, name = manifest.split("/")
        # A monorepo's lock file is above its packages.
        above = ["/".join(folders[:depth]) or "." for depth in range(len(folders), -1, -1)]
        for folder, lock in ((folder, lock) for folder in above for lock in _LOCKS[name]):
            if (await sandbox.read_snapshot(snapshot, f"{folder}/{lock}")).kind:
                commands.append(f"cd {shlex.quote(f'./{folder}')} && {_LOCKS[name][lock]}")
                break
    return list(dict.fromkeys(commands))
