"""What is known of package managers: where they download from, and how they update lock files."""

import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from google.protobuf.duration_pb2 import Duration

from agent_service.journal.metadata import Files
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell.sandbox import v1 as sandbox_pb

TIMEOUT = Duration(seconds=60)
MAX_OUTPUT_BYTES = 256 * 1024

# A manager is asked if the setup names it, or if the project has its manifest. Python's default
# index keeps its files on a second host, which only pip's own code names.
_ASK = r"""
uses() {
  printf %s "$SETUP" | grep -qwE "$1" && return
  shift
  for name; do [ -e "$name" ] && return; done
  return 1
}
exec 2>/dev/null
if uses 'pip3?|uv|poetry|pdm|pipenv|tox' pyproject.toml setup.py requirements*.txt; then
  "$(command -v python3 || command -v python)" -c '
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options, _ = create_command("install").parse_args([])
print(options.index_url, *options.extra_index_urls, *options.find_links)
if options.index_url == PyPI.simple_url:
    print("https://" + PyPI.file_storage_domain)'
  grep -hE '^ *(-i|-f|--(extra-)?index-url|--find-links)' requirements*.txt
  env | grep -E '^UV_(DEFAULT_|EXTRA_)?INDEX(_URL)?='
fi
if uses 'npm|npx|yarn|pnpm' package.json; then
  npm config list --json | grep -E '^ *"(@.*:)?registry"'
  [ -e yarn.lock ] && { yarn config get registry; yarn config get npmRegistryServer; }
fi
if uses go go.mod; then
  go env GOPROXY
  go env GOSUMDB | sed 's,^,https://,; s,+.*,,'
fi
"""
_URL = re.compile(r"""https?://[^\s"',|/]+""")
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


async def configured_urls(
    sandbox: SandboxHandle, given: Sequence[str], detected: Sequence[str]
) -> list[str]:
    """With those in the caller's own commands. The agent may have put any URL in the others."""
    commands = "\n".join(given)
    request = sandbox_pb.ExecRequest(
        exec_id="registries",
        command=f"SETUP=$(cat)\n{_ASK}",
        stdin="\n".join([commands, *detected]).encode(),
        timeout=TIMEOUT,
        max_output_bytes=MAX_OUTPUT_BYTES,
    )
    answer = await sandbox.capture(request)
    output = answer.stdout + b"\n" + answer.stderr
    return _URL.findall(f"{commands}\n{output.decode(errors='replace')}")


@dataclass(frozen=True)
class LockUpdate:
    folder: str
    commands: tuple[str, ...]
    """One for each lock file there. A project may still have that of its former manager."""

    def command_for(self, setup: Sequence[str]) -> str:
        """That of the manager which the setup names last, as an earlier one may only install it."""
        words = re.findall(r"\b\w+\b(?! run\b)", "\n".join(setup))
        last_use = {word: place for place, word in enumerate(words)}
        command = max(self.commands, key=lambda each: last_use.get(each.split()[0], -1))
        return f"cd {shlex.quote(f'./{self.folder}')} && {command}"


async def lock_updates(sandbox: SandboxHandle, snapshot: str, files: Files) -> list[LockUpdate]:
    """For the manifests that the agent has changed."""
    changed, updates = sorted(map(unquote, files)), []
    manifests = [path for path in changed if posixpath.basename(path) in _LOCKS]
    for manifest in manifests[:MAX_LOCKED_MANIFESTS]:
        *folders, name = manifest.split("/")
        # A monorepo's lock file is above its packages.
        above = ["/".join(folders[:depth]) or "." for depth in range(len(folders), -1, -1)]
        for folder in above:
            commands = [
                command
                for lock, command in _LOCKS[name].items()
                if (await sandbox.read_snapshot(snapshot, f"{folder}/{lock}")).kind
            ]
            if commands:
                updates.append(LockUpdate(folder, tuple(commands)))
                break
    return list(dict.fromkeys(updates))
