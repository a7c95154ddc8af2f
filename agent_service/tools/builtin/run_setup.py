"""The tool that runs the caller's set-up on the agent's changes."""

import posixpath
import shlex
from typing import Annotated
from urllib.parse import unquote

from pydantic import Field

from agent_service.tools.tool import Effect, ToolContext, ToolError, tool
from agent_service.workspace.patches import too_large
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.setup import PatchedSetupError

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
_REPLACED = (
    "The set-up has run on your changes, in a new sandbox that is now yours. Running processes, "
    "ignored files, changes to .git and files outside /workspace did not come along."
)


@tool(Effect.CHANGES_SANDBOX)
async def run_setup(
    use: ToolContext,
    update_lock_files: Annotated[
        bool,
        Field(description="First update the lock file of each manifest that you have changed."),
    ] = False,
) -> str:
    """Run the task's set-up again, on your changes. Use it to install a dependency that you have
    just declared in the project's manifest, since you have no network yourself. It takes as long
    as a fresh install. If it fails, your sandbox stays as it was."""
    run = use.run
    if not run.request.setup:
        raise ToolError("This task has no set-up.")
    if use.key not in run.state.keys:
        await run.workspace.save(everything=True)
        if too_large(run.state.files):
            raise ToolError("Some of your changes are too large to keep. Move them to /tmp first.")
        locks = await use.read(lambda box: _lock_commands(use, box)) if update_lock_files else []
        try:
            await run.workspace.set_up_again(use.call.id, use.key, locks)
        except PatchedSetupError as error:
            raise ToolError(str(error)) from None
    use.changed_paths = []
    return _REPLACED


async def _lock_commands(use: ToolContext, sandbox: SandboxHandle) -> list[str]:
    held, commands = use.run.state.sandbox, []
    assert held
    changed = sorted(map(unquote, use.run.state.files))
    manifests = [path for path in changed if posixpath.basename(path) in _LOCKS]
    for manifest in manifests[:MAX_LOCKED_MANIFESTS]:
        *folders, name = manifest.split("/")
        # A monorepo's lock file is above its packages.
        places = ["/".join(folders[:depth]) or "." for depth in range(len(folders), -1, -1)]
        for folder, lock in ((folder, lock) for folder in places for lock in _LOCKS[name]):
            if (await sandbox.read_snapshot(held.snapshot, f"{folder}/{lock}")).kind:
                commands.append(f"cd {shlex.quote(f'./{folder}')} && {_LOCKS[name][lock]}")
                break
    return list(dict.fromkeys(commands))
