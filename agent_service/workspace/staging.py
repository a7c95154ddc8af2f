"""Turns a patch into the git tree to publish, and refuses what must not be pushed.

The patch is against checked-out files, so it goes through git's index as a person's edits would.
That gives each file the line ends and the encoding that the repository's attributes ask for.
"""

from collections.abc import AsyncIterator, Collection
from functools import partial
from typing import NamedTuple

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.path_patterns import PathPatterns
from agent_service.workspace.changes import changes_between, path_name
from agent_service.workspace.patches import read_patch
from agent_service.workspace.remote import git_error, push_failure, read_fields, run_git
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._common.retries import source_of
from workcell._server.masking import Masker
from workcell._server.offloading import offload
from workcell._server.workdir import workdir_of
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

MAX_NAMED_FILES = 20
OVERLAP_BYTES = 64 * 1024

# A push runs these with the repository's secrets, before anyone has reviewed them. In lower case.
_WORKFLOWS = PathPatterns(
    """/.github/workflows /.github/actions /.gitea/workflows /.forgejo/workflows *.gitlab-ci.yml
    /.gitlab/ci /.circleci /.buildkite /.woodpecker /.woodpecker.y*ml /.drone.yml /.travis.yml
    /.cirrus.yml /.cirrus.star /.semaphore /.teamcity /.tekton jenkinsfile jenkinsfile.*
    azure-pipelines*.y*ml /.azure-pipelines /bitbucket-pipelines.yml /appveyor.yml /.appveyor.yml
    cloudbuild.y*ml buildspec.y*ml""".split()
)
# A link in the place of one of these could lead to workflows anywhere.
_WORKFLOW_FOLDERS = (".github", ".gitea", ".forgejo", ".gitlab")
# These name the hosts that a clone and a push contact, so they would give the agent a network.
_HOST_LISTS = (b".gitmodules", b".lfsconfig")

# The workspace lacks the base commit if its message has a secret.
_FETCH_BASE = """git cat-file -e "$BASE" 2>/dev/null ||
  git fetch --quiet --no-tags --no-recurse-submodules --depth 1 -- "$URL" "$BASE"
"""
_INSPECT = r"""export GIT_INDEX_FILE=/tmp/index
git read-tree "$BASE"
git ls-files -z --stage | sed -zn 's/^160000 [^\t]*\t//p' >/tmp/submodules
git diff-files -z --name-only --diff-filter=D --ignore-submodules | sort -z >/tmp/missing
comm -z -12 /tmp/changed /tmp/missing >/tmp/deleted
comm -z -23 /tmp/changed /tmp/missing | git check-attr -z --stdin filter >/tmp/filters
"""
# As under git-lfs, a link, an empty file and a pointer are committed as they are.
_STAGE = r"""export GIT_INDEX_FILE=/tmp/index
git update-index -z --force-remove --stdin </tmp/deleted
git update-index -z --add --replace --stdin </tmp/plain
mkdir /tmp/lfs
: >/tmp/large-content
spec='version https://git-lfs.github.com/spec/v1'
while IFS= read -r -d '' path; do
  file=$PWD/$path
  if [ -L "$file" ] || [ ! -s "$file" ] ||
    { [ "$(wc -c <"$file")" -lt 1024 ] && [ "$(head -n1 "$file")" = "$spec" ]; }; then
    git update-index --add --replace -- "$path"
    continue
  fi
  oid=$(sha256sum <"$file" | cut -c1-64)
  pointer=$(printf '%s\noid sha256:%s\nsize %s\n' "$spec" "$oid" "$(wc -c <"$file")" |
    git hash-object -w --stdin)
  [ -x "$file" ] && mode=100755 || mode=100644
  git update-index --add --replace --cacheinfo "$mode" "$pointer" "$path"
  ln -sf "$file" "/tmp/lfs/$oid"
  { printf '\n++ b/%s\n' "$path"; cat "$file"; } >>/tmp/large-content
done </tmp/large
tree=$(git write-tree)
git diff-tree -r --patch --text --unified=0 --no-renames "$BASE" "$tree" >/tmp/diff
git diff-tree -r -z --name-only --diff-filter=A --no-renames "$BASE" "$tree" >/tmp/names
{ tr '\0' '\n' </tmp/names; sed -n 's/^+//p' /tmp/diff; cat /tmp/large-content; } >/tmp/added
echo "$tree"
"""
_FILE_HEADER = "\n++ b/"


class Staged(NamedTuple):
    tree: str
    large_files: str
    """The folder of the Git LFS objects that the tree needs, if there may be any."""


async def stage(journal: Journal, request: pb.RunTaskRequest, sandbox: SandboxHandle) -> Staged:
    """The sandbox is new, and every step may be repeated in it."""
    changed = await _apply_patch(journal, sandbox)
    await offload(_refuse_unreviewed, request, changed)
    source, base = request.workspace.git, {"BASE": journal.state.base_commit}
    if (ran := await run_git(sandbox, "base", _FETCH_BASE, base, source)).exit.code:
        raise push_failure(journal, source, ran)
    await _write_paths(sandbox, "changed", changed)
    await _run(journal, sandbox, "inspect", _INSPECT)
    await offload(_refuse_submodules, changed, await read_fields(sandbox, "submodules"))
    fields = await read_fields(sandbox, "filters")
    filters = dict(zip(fields[::3], fields[2::3], strict=True))
    plain = [path for path, name in filters.items() if name in (b"unspecified", b"unset")]
    large = [path for path, name in filters.items() if name == b"lfs"]
    if filtered := filters.keys() - plain - set(large):
        raise _refusal(
            f"changes {listed(filtered)}, which .gitattributes gives a filter that Workcell "
            "does not run. Apply the patch in a checkout that has the filter."
        )
    await _write_paths(sandbox, "plain", plain)
    await _write_paths(sandbox, "large", large)
    tree = await _run(journal, sandbox, "stage", _STAGE)
    await _refuse_secrets(sandbox, journal.masker)
    return Staged(tree, "/tmp/lfs" if large else "")


async def _apply_patch(journal: Journal, sandbox: SandboxHandle) -> list[bytes]:
    """Gives the changed paths, since those that the agent's sandbox named could be forged."""
    upload = sandbox_pb.UploadArchiveRequest(unwrap=True, operation_id="workspace")
    archive = partial(journal.read_artifact, journal.state.workspace_artifact_id)
    await sandbox.upload_archive(upload, archive)
    base = (await sandbox.snapshot(operation_id="untouched")).snapshot_id
    patch = partial(read_patch, journal, journal.state.files)
    patched = await sandbox.apply_patch(base, patch, operation_id="patch")
    return (await changes_between(sandbox, base, patched)).raw_paths


def _is_workflow(path: str) -> bool:
    return path.lower() in _WORKFLOW_FOLDERS or _WORKFLOWS.match(path.lower())


def _refuse_unreviewed(request: pb.RunTaskRequest, changed: list[bytes]) -> None:
    editable = PathPatterns(request.editable_paths, workdir_of(request.sandbox))
    workflows = [path for path in changed if _is_workflow(path_name(path))]
    host_lists = [path for path in changed if path in _HOST_LISTS]
    for what, paths in (
        ("CI workflows, which a push would run", workflows),
        ("which hosts a clone of the branch would contact", host_lists),
    ):
        if refused := [path for path in paths if not editable.match(path_name(path))]:
            raise _refusal(
                f"changes {what}: {listed(refused)}. Review those changes. To accept them, name "
                "the files in editable_paths (--editable), in a task that continues this one."
            )


def _refuse_submodules(changed: list[bytes], submodules: list[bytes]) -> None:
    folders = tuple(path + b"/" for path in submodules)
    if inside := [path for path in changed if (path + b"/").startswith(folders)]:
        raise _refusal(
            f"changes files of a submodule, which is another repository: {listed(inside)}. "
            "Run a task on that repository for them."
        )


async def _refuse_secrets(sandbox: SandboxHandle, masker: Masker) -> None:
    """Only what the commit adds counts: the remote has the rest already."""

    async def search(replies: AsyncIterator[sandbox_pb.ReadFileResponse]) -> None:
        rest, where = b"", "a file's name"
        async for reply in replies:
            data = rest + reply.data
            text = "\n" + data.decode(errors="replace")
            spans = await offload(masker.spans, text)
            if (header := text.rfind(_FILE_HEADER, 0, spans[0][0] if spans else None)) >= 0:
                where = text[header + len(_FILE_HEADER) :].partition("\n")[0].strip()
            if spans:
                raise _refusal(
                    f"holds one of this task's secrets, in {where}. Continue the task, and have "
                    "the agent remove it."
                )
            rest = data[-OVERLAP_BYTES:]

    if masker.secrets:
        request = sandbox_pb.ReadFileRequest(path="/tmp/added", allow_outside_workspace=True)
        await sandbox.read_file(request, search)


async def _run(journal: Journal, sandbox: SandboxHandle, key: str, script: str) -> str:
    ran = await run_git(sandbox, key, script, {"BASE": journal.state.base_commit})
    if ran.exit.code:
        raise TaskFailedError(
            "PUBLISH_FAILED", f"Git can't commit the patch.\n{git_error(journal, ran)}"
        )
    return ran.stdout.decode().strip()


async def _write_paths(sandbox: SandboxHandle, name: str, paths: list[bytes]) -> None:
    request = sandbox_pb.WriteFileRequest(
        path=f"/tmp/{name}", operation_id=f"{name}-paths", allow_outside_workspace=True
    )
    await sandbox.write_file(request, source_of(b"\0".join([*sorted(paths), b""])))


def listed(paths: Collection[bytes]) -> str:
    more = len(paths) - MAX_NAMED_FILES
    named = ", ".join(map(path_name, sorted(paths)[:MAX_NAMED_FILES]))
    return named + (f" and {more} more" if more > 0 else "")


def _refusal(why: str) -> TaskFailedError:
    return TaskFailedError("PUBLISH_REFUSED", f"Nothing was pushed, because the patch {why}")
