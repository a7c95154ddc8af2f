"""Moves a conversation's changes to the new workspace that a continuation brings."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import quote_from_bytes

from agent_service.interruptions import TaskFailedError
from agent_service.journal.metadata import EventMetadata, Files, PreviousBase, Rebase
from agent_service.text import head_and_tail
from agent_service.workspace import conflicts, image_files
from agent_service.workspace.changes import path_name
from agent_service.workspace.patches import names, read_patch, store_diff, too_large
from agent_service.workspace.remote import git_error, read_fields, run_git
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.workspace import MAX_PATHS_IN_EVENT, Workspace
from workcell._server.masking import Masker
from workcell._server.offloading import offload
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

MAX_SHOWN_CHARS = 12_000

_ADD_IMAGE_FILES = """git --git-dir=/dev/null apply --whitespace=nowarn /tmp/image
cp -a . /tmp/old
"""
# Once the conversation has pushed, history says which of its work the new base has. Without that,
# a person's later edit to the agent's lines would be a conflict, or be undone.
# This prints the merge's base, and then the commits whose work the merged files will have.
# - `start` is where the conversation's work begins. That is before the old base, if the old base is
#   on a branch that the conversation has pushed, and the default branch has not taken it.
# - `fork` is the latest of the known commits' history that the new base has too.
_FIND_FORK = """cd /tmp/old
if [ ${#OLD} = ${#NEW} ]; then
  fetch "$NEW"
  fetch "$OLD" 2>/dev/null || true
fi
git cat-file -e "$OLD" 2>/dev/null || exit 0
known= upstream= shared=
for commit in $INCLUDED $OLD; do
  git cat-file -e "$commit" 2>/dev/null || continue
  known="$known $commit"
  git rev-list --first-parent "$commit" | grep -qxF "$PUSHED" || upstream="$upstream $commit"
  ! is_ancestor "$commit" "$NEW" || shared="$shared $commit"
done
start=$(git merge-base "$OLD" $upstream 2>/dev/null) || start=$OLD
if [ "$start" != "$OLD" ] && [ -z "$KEEPS_BRANCH" ] && [ ${#OLD} = ${#NEW} ]; then
  fetch HEAD 2>/dev/null && is_ancestor "$OLD" FETCH_HEAD && start=$OLD
fi
if ! fork=$(git merge-base "$NEW" $known 2>/dev/null); then
  echo "$start"
elif ! is_ancestor "$fork" "$OLD" && ! is_ancestor "$OLD" "$fork"; then
  # Back on the branch from a newer main, whose changes are not the agent's to bring.
  git merge-tree --write-tree "$OLD" "$fork" >/tmp/both || [ $? = 1 ]
  echo "$(head -n1 /tmp/both)" $shared
elif [ -n "$KEEPS_BRANCH" ] || is_ancestor "$start" "$fork"; then
  echo "$fork" $INCLUDED "$OLD"
else
  echo "$start" $shared
fi
"""
# Patches are between files as they are on disk, so this repository converts nothing.
_MERGE = rf"""git init --quiet --bare /tmp/raw
mkdir -p /tmp/raw/info /tmp/old
echo '* -text -filter -ident -working-tree-encoding !diff !merge !conflict-marker-size' \
  >/tmp/raw/info/attributes
raw() {{ git --git-dir=/tmp/raw -c user.name=Workcell -c user.email=workcell@localhost "$@"; }}
tree_of() {{
  rm -f /tmp/raw/index
  find "$1" -name .git -prune -o \( -type f -o -type l \) -printf '%P\0' |
    raw -C "$1" --work-tree="$1" update-index -z --add --stdin || exit
  raw write-tree
}}
cd /tmp
new=$(tree_of "$OLDPWD")
old=$(tree_of /tmp/old)
[ ! -s /tmp/patch ] || raw apply --cached --whitespace=nowarn /tmp/patch
ours=$(raw write-tree)
raw diff-tree -r -z --name-status --no-renames "$old" "$new" >/tmp/moved

if [ -n "$FORK" ] && [ "$FORK" != "$OLD" ]; then
  cd /tmp/old
  since() {{ git diff-tree -r -z --name-only --no-renames --ignore-submodules "$OLD" "$FORK" $1; }}
  since --diff-filter=D | xargs -0r rm -f --
  git read-tree "$FORK"
  since --diff-filter=d | GIT_LFS_SKIP_SMUDGE=1 git checkout-index -f -z --stdin
  # Git has only an LFS file's pointer. If one side left the file alone, that side has its content.
  git grep --cached -lz '^oid sha256:' | sort -z >/tmp/pointers
  since --diff-filter=d | sort -z | comm -z -12 - /tmp/pointers | while IFS= read -r -d '' path; do
    oid=$(sed -n 's/^oid sha256://p' "./$path")
    for side in "$new" "$ours"; do
      if [ "$(raw cat-file blob "$side:$path" 2>/dev/null | sha256sum)" = "$oid  -" ]; then
        raw cat-file blob "$side:$path" >"./$path"
      fi
    done
  done
  cd /tmp
  old=$(tree_of /tmp/old)
fi
base=$(raw commit-tree -m base "$old")
raw branch {conflicts.OURS} "$(raw commit-tree -m ours -p "$base" "$ours")"
raw branch {conflicts.THEIRS} "$(raw commit-tree -m theirs -p "$base" "$new")"
raw -c merge.conflictStyle=diff3 -c merge.directoryRenames=false merge-tree --write-tree -z \
  --name-only --no-messages {conflicts.OURS} {conflicts.THEIRS} >/tmp/merge || [ $? = 1 ]
merged=$(head -zn1 /tmp/merge | tr -d '\0')
tail -zn+2 /tmp/merge >/tmp/conflicts

raw read-tree "$merged"
while IFS= read -r -d '' path; do
  raw cat-file blob "$merged:$path" 2>/dev/null |
    sed -n '/^<<<<<<< {conflicts.OURS}/,/^>>>>>>> {conflicts.THEIRS}/p' >/tmp/hunks
  printf '\n%s:\n' "$path"
  if [ -s /tmp/hunks ]; then
    head -c {MAX_SHOWN_CHARS * 4} /tmp/hunks
  else
    blob=$(raw cat-file blob "$new:$path" 2>/dev/null | raw hash-object -w --stdin)
    raw update-index --add --cacheinfo 100644 "$blob" "$path{conflicts.SUFFIX}"
    printf 'See %s\n' "$path{conflicts.SUFFIX}"
  fi
done </tmp/conflicts
raw diff-tree -r --patch --binary --full-index --no-renames "$new" "$(raw write-tree)" >/tmp/merged
"""


@dataclass
class _Merge:
    files: Files = field(default_factory=dict)
    included_commits: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    shown: str = ""
    may_hold_agents_work: bool = False


async def rebase(workspace: Workspace, previous: PreviousBase) -> None:
    state, provisioner = workspace.state, workspace.provisioner

    async def merge_and_record(sandbox: SandboxHandle) -> None:
        if from_image:  # both workspaces go on top of these, as in the agent's sandbox
            await _write_patch(workspace, sandbox, "image", from_image)
            await _run(workspace, sandbox, "image", _ADD_IMAGE_FILES, {})
        await _record(workspace, previous, await _merge(workspace, previous, sandbox))
        await provisioner.release(sandbox)

    if previous.files or state.initial.written or state.pushed_commits:
        journal, request = workspace.journal, workspace.request
        from_image = await image_files.originals(journal, provisioner, request, previous.files)
        spec = sandbox_pb.SandboxSpec(limits=request.sandbox.limits)
        await provisioner.with_empty("rebase", spec, merge_and_record)
    else:
        await _record(workspace, previous, _Merge())


async def _merge(workspace: Workspace, previous: PreviousBase, sandbox: SandboxHandle) -> _Merge:
    journal, state = workspace.journal, workspace.state
    await _unpack(workspace, sandbox, state.workspace_artifact_id)
    base = (await sandbox.snapshot(operation_id="untouched")).snapshot_id
    await _unpack(workspace, sandbox, previous.artifact_id, "/tmp/old")
    await _write_patch(workspace, sandbox, "patch", previous.files)

    fork, *included = await _find_fork(workspace, previous, sandbox) or [""]
    shown = await _run(workspace, sandbox, "merge", _MERGE, {"OLD": previous.commit, "FORK": fork})

    async def keep(replies: AsyncIterator[sandbox_pb.ReadFileResponse]) -> str:
        return await journal.store_artifact(reply.data async for reply in replies)

    read = sandbox_pb.ReadFileRequest(path="/tmp/merged", allow_outside_workspace=True)
    patch = partial(journal.read_artifact, await sandbox.read_file(read, keep))
    merged = await sandbox.apply_patch(base, patch, snapshot_only=True)
    diff = sandbox_pb.DiffRequest(from_snapshot_id=base, to_snapshot_id=merged)
    sections = await store_diff(journal, sandbox, diff)
    moved = await read_fields(sandbox, "moved")
    return _Merge(
        files={path: section for path, section in sections.items() if section},
        included_commits=list(dict.fromkeys(included)),
        conflicts=list(map(path_name, await read_fields(sandbox, "conflicts"))),
        shown=shown,
        may_hold_agents_work=_may_hold(
            state.initial.written, dict(zip(moved[1::2], moved[::2], strict=True))
        ),
    )


async def _find_fork(
    workspace: Workspace, previous: PreviousBase, sandbox: SandboxHandle
) -> list[str]:
    state = workspace.state
    if not (state.pushed_commits and previous.commit):
        return []
    variables = {
        "OLD": previous.commit,
        "NEW": state.base_commit,
        "INCLUDED": " ".join(state.included_commits),
        "PUSHED": "\n".join(state.pushed_commits),
        "KEEPS_BRANCH": "yes" * previous.keeps_branch,
    }
    source = workspace.request.workspace.git if state.base_commit else None
    return (await _run(workspace, sandbox, "fork", _FIND_FORK, variables, source)).split()


def _may_hold(written: dict[str, bool], moved: dict[bytes, bytes]) -> bool:
    """False only with proof: the agent's work may have been edited, or its files renamed."""
    is_touched = any(quote_from_bytes(path) in written for path in moved)
    return is_touched or (any(written.values()) and b"A" in moved.values())


async def _record(workspace: Workspace, previous: PreviousBase, merge: _Merge) -> None:
    state = workspace.state
    is_patched = (
        state.initial.base_is_patched or state.initial.is_rewound or merge.may_hold_agents_work
    )
    hosts = state.initial.trusted_hosts
    if is_patched and not state.initial.base_is_patched:
        hosts = await _hosts_of(workspace, previous)
    outcome = Rebase(
        files=merge.files,
        included_commits=merge.included_commits,
        base_is_patched=is_patched,
        trusted_hosts=hosts,
    )
    rebased = pb.Rebased(
        conflicts=merge.conflicts[:MAX_PATHS_IN_EVENT],
        base_is_patched=is_patched,
    )
    briefing = await offload(_briefing, previous, merge, workspace.journal.masker)
    metadata = EventMetadata(rebase=outcome, briefing=briefing)
    await workspace.journal.append(pb.Event(rebased=rebased), metadata)


async def _hosts_of(workspace: Workspace, previous: PreviousBase) -> list[str]:
    """What `*` stands for from now on. The new base's configuration may be the agent's."""

    async def ask(sandbox: SandboxHandle) -> list[str]:
        await _unpack(workspace, sandbox, previous.artifact_id)
        hosts = await workspace.setup.configured_hosts(sandbox)
        await workspace.provisioner.release(sandbox)
        return [*previous.reached_hosts, *hosts]

    if not workspace.setup.may_reach_any_host:
        return previous.reached_hosts
    return await workspace.provisioner.with_empty("old-base", workspace.request.sandbox, ask)


def _briefing(previous: PreviousBase, merge: _Merge, masker: Masker) -> str:
    parts = [
        "The workspace has been replaced by a newer one, so read a file again before you rely on "
        "it. Your earlier changes that it lacked have been merged into it."
    ]
    if lost := names(too_large(previous.files), MAX_PATHS_IN_EVENT):
        parts.append(f"These were too large to keep: {', '.join(lost)}.")
    if merge.conflicts:
        parts.append(f"Some of them conflict with it. {conflicts.ADVICE}")
        parts.append(head_and_tail(masker.text(merge.shown), MAX_SHOWN_CHARS))
    return masker.text("\n".join(parts))


async def _unpack(
    workspace: Workspace, sandbox: SandboxHandle, artifact_id: str, folder: str = ""
) -> None:
    if artifact_id:
        upload = sandbox_pb.UploadArchiveRequest(
            path=folder,
            unwrap=True,
            operation_id="elsewhere" if folder else "workspace",
            allow_outside_workspace=bool(folder),
        )
        await sandbox.upload_archive(upload, partial(workspace.journal.read_artifact, artifact_id))


async def _write_patch(
    workspace: Workspace, sandbox: SandboxHandle, name: str, files: Files
) -> None:
    write = sandbox_pb.WriteFileRequest(
        path=f"/tmp/{name}", operation_id=f"{name}-file", allow_outside_workspace=True
    )
    await sandbox.write_file(write, partial(read_patch, workspace.journal, files))


async def _run(
    workspace: Workspace,
    sandbox: SandboxHandle,
    key: str,
    script: str,
    variables: dict[str, str],
    remote: pb.GitSource | None = None,
) -> str:
    ran = await run_git(sandbox, key, script, variables, remote)
    if ran.exit.code:
        raise TaskFailedError(
            "REBASE_FAILED",
            "Can't merge the conversation's changes into the new workspace. They are kept, so "
            f"this task can be continued.\n{git_error(workspace.journal, ran)}",
        )
    return ran.stdout.decode(errors="replace")
