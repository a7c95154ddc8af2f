"""Commits a task's patch, and pushes it to a branch: never by force, and once.

The commit's parents and time are journaled before the push. After a crash the same commit is made
again, and a branch that has it is left alone.
"""

import textwrap
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.journal.metadata import EventMetadata, PlannedCommit
from agent_service.request_rules import AUTHOR
from agent_service.workspace import image_files
from agent_service.workspace.provision import Provisioner
from agent_service.workspace.remote import git_error, push_failure, run_git, upload_large_files
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.staging import listed, stage
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

DEFAULT_AUTHOR = "Workcell <workcell@localhost>"
SUBJECT_CHARS = 72
_IS_DEFAULT, _HAS_MOVED, _NAME_CLASHES, _DECLINED, _UNDOES_SUBMODULE = range(64, 69)

_FUNCTIONS = rf"""target=refs/heads/$BRANCH
find_tip() {{
  git ls-remote --symref -- "$URL" HEAD 'refs/heads/*' >/tmp/refs || exit
  tip=
  while read -r id name rest; do
    if [ "$id" = ref: ]; then
      [ "$name $rest" != "$target HEAD" ] && [ "$rest" != "$target" ] || exit {_IS_DEFAULT}
      continue
    fi
    [ "$name" != "$target" ] || tip=$id
    case $name/ in "$target"/?*) exit {_NAME_CLASHES} ;; esac
    case $target in "$name"/*) exit {_NAME_CLASHES} ;; esac
  done </tmp/refs
}}
tip_is_in_base() {{
  [ -z "$tip" ] || [ "$tip" = "$BASE" ] || is_ancestor "$tip" "$BASE" && return
  fetch "$BASE" || exit
  is_ancestor "$tip" "$BASE"
}}
tip_is_included() {{ case " $INCLUDED " in *" $tip "*) [ -n "$tip" ] ;; *) false ;; esac; }}
commit() {{
  export GIT_AUTHOR_DATE="@$TIME +0000" GIT_COMMITTER_DATE="@$TIME +0000"
  plain=$(printf '%s\n' "$MESSAGE" | git commit-tree $(printf -- '-p %s ' $PARENTS) "$TREE")
  git cat-file commit "$plain" >/tmp/commit
  # By this header, the setup cache knows the agent's work in any later task.
  {{ sed '/^committer /q' /tmp/commit; printf 'workcell-branch %s\n' "$BRANCH"
    sed '1,/^committer /d' /tmp/commit; }} | git hash-object -t commit -w --stdin
}}
"""
# A dry run asks the server for the right to push, and sends nothing.
_CHECK = f"""[ ${{#BASE}} = 40 ] || export GIT_DEFAULT_HASH=sha256
git init --quiet .
probe=$(git commit-tree -m probe "$(git write-tree)")
git push --quiet --dry-run -- "$URL" "$probe:refs/heads/workcell-$probe"
find_tip
tip_is_included || tip_is_in_base || exit {_HAS_MOVED}
"""
# The tree is always the verified one. A tip that the base lacks becomes the first parent.
_PLAN = f"""find_tip
TIME=$(date +%s) PARENTS=$BASE
if tip_is_included && [ "$tip" != "$BASE" ]; then
  fetch "$tip"
  if is_ancestor "$BASE" "$tip"; then PARENTS=$tip
  elif ! tip_is_in_base; then PARENTS="$tip $BASE"
  fi
else
  tip_is_in_base || exit {_HAS_MOVED}
fi
if [ "$PARENTS" != "$BASE" ]; then
  pins() {{ git ls-tree -r "$1" | sed -n '/^160000/p'; }}
  fork=$(git merge-base "$tip" "$BASE" || echo "$BASE")
  [ "$(pins "$tip")" = "$(pins "$fork")" ] || [ "$(pins "$tip")" = "$(pins "$TREE")" ] ||
    exit {_UNDOES_SUBMODULE}
fi
if [ "$PARENTS" != "$BASE" ] && [ "$PARENTS" = "$tip" ] &&
  [ "$TREE" = "$(git rev-parse "$tip^{{tree}}")" ]; then
  echo "$tip $TIME"
elif [ "$PARENTS" != "$BASE" ] || [ "$TREE" != "$(git rev-parse "$BASE^{{tree}}")" ]; then
  id=$(commit)
  echo "$id $TIME $PARENTS"
fi
"""
# A push that seems to fail may have arrived, so the branch is looked at after each.
_PUSH = f"""is_pushed() {{
  find_tip
  [ -n "$tip" ] || return 1
  [ "$tip" != "$COMMIT" ] || return 0
  fetch "$tip" || exit
  is_ancestor "$COMMIT" "$tip"
}}
is_pushed && exit
[ -n "$PARENTS" ] || exit {_HAS_MOVED}
for parent in $PARENTS; do git cat-file -e "$parent" 2>/dev/null || fetch "$parent"; done
[ "$(commit)" = "$COMMIT" ] || {{ echo "The commit $COMMIT can't be made again." >&2; exit 1; }}
for pause in 1 3 0; do
  git push --porcelain --no-follow-tags --recurse-submodules=no -- "$URL" "$COMMIT:$target" \\
    >/tmp/pushed && exit
  before=$tip
  is_pushed && exit
  [ "$tip" = "$before" ] && ! grep -q '^!.*\\[rejected\\]' /tmp/pushed || exit {_HAS_MOVED}
  grep '^!.*\\[remote rejected\\]' /tmp/pushed >&2 && exit {_DECLINED}
  sleep $pause
done
exit 1
"""


@dataclass(frozen=True)
class Publisher:
    journal: Journal
    provisioner: Provisioner
    request: pb.RunTaskRequest

    async def check(self) -> None:
        """Ends a task whose push would be refused, before the model is paid."""

        async def ask(sandbox: SandboxHandle) -> None:
            await self._run(sandbox, "check", _CHECK)
            await self.provisioner.release(sandbox)

        await self.provisioner.with_empty(f"remote-{self.journal.claim.epoch}", self._spec, ask)
        extra = await image_files.beside_the_workspace(self.journal, self.provisioner, self.request)
        if extra:
            raise TaskFailedError(
                "PUBLISH_REFUSED",
                f"The image has files in the workspace that the repository lacks: {listed(extra)}. "
                "The agent and the checks would see them, but the commit would not have them. "
                "Build the image from this commit, or use another workdir.",
            )

    async def publish(self, may_begin: Callable[[], Awaitable[bool]]) -> None:
        """Publishes the present files. `may_begin` is asked at the last moment for stopping."""
        state = self.journal.state

        async def plan_and_push(sandbox: SandboxHandle) -> None:
            tree, large_files = await stage(self.journal, self.request, sandbox)
            planned = state.pending_push or await self._plan(sandbox, tree, key)
            if planned and large_files and not state.pending_push:
                await upload_large_files(self.journal, sandbox, self.request, large_files)
            if planned and (state.pending_push or await may_begin()):
                await self._announce(planned, done=False)
                await self._push(sandbox, tree, planned)
                await self._announce(planned, done=True)
            await self.provisioner.release(sandbox)

        key = state.pending_push.key if state.pending_push else f"publish-{state.trial}"
        if state.files and f"{key}-done" not in state.keys:
            await self.provisioner.with_empty(key, self._spec, plan_and_push)

    async def finish_push(self) -> None:
        """Sees a push that has begun to its end. Call it before the files can change."""

        async def never() -> bool:
            return False

        if self.journal.state.pending_push:
            await self.publish(never)

    @property
    def _spec(self) -> sandbox_pb.SandboxSpec:
        """Not the task's image or variables, which could bring the project's code with them."""
        return sandbox_pb.SandboxSpec(limits=self.request.sandbox.limits)

    async def _plan(self, sandbox: SandboxHandle, tree: str, key: str) -> PlannedCommit | None:
        """None if git sees no change, as when only line ends differ."""
        if not (fields := (await self._run(sandbox, "plan", _PLAN, TREE=tree)).split()):
            return None
        commit, time, *parents = fields
        return PlannedCommit(key=key, id=commit, time=int(time), parents=parents)

    async def _push(self, sandbox: SandboxHandle, tree: str, planned: PlannedCommit) -> None:
        commit = {"TREE": tree, "PARENTS": " ".join(planned.parents), "TIME": str(planned.time)}
        await self._run(sandbox, "push", _PUSH, COMMIT=planned.id, **commit)

    async def _announce(self, planned: PlannedCommit, *, done: bool) -> None:
        push = pb.Push(branch=self.request.publish.branch, commit=planned.id, done=done)
        metadata = EventMetadata(key=planned.key + "-done" * done, planned_commit=planned)
        await self.journal.append(pb.Event(push=push), metadata)

    async def _run(self, sandbox: SandboxHandle, key: str, script: str, **more: str) -> str:
        source, branch = self.request.workspace.git, self.request.publish.branch
        ran = await run_git(sandbox, key, _FUNCTIONS + script, self._variables() | more, source)
        if ran.exit.code == _IS_DEFAULT:
            raise TaskFailedError(
                "PUBLISH_REFUSED",
                f"{branch} is the default branch of {source.url}, and nobody has reviewed the "
                "patch. Name another in publish.branch.",
            )
        if ran.exit.code == _NAME_CLASHES:
            raise TaskFailedError(
                "PUBLISH_REFUSED",
                f"Git can't have {branch} beside a branch of {source.url} that is its folder, or "
                "is inside it. Name another in publish.branch.",
            )
        if ran.exit.code == _UNDOES_SUBMODULE:
            raise TaskFailedError(
                "PUBLISH_REFUSED",
                f"The branch {branch} moves a submodule. A patch can't hold that change, so the "
                f"push would undo it. Merge with git, and continue with {branch} as the ref.",
            )
        if ran.exit.code == _DECLINED:
            raise TaskFailedError(
                "PUBLISH_REFUSED",
                f"{source.url} declined the push to {branch}.\n{git_error(self.journal, ran)}",
            )
        if ran.exit.code == _HAS_MOVED:
            raise TaskFailedError(
                "BRANCH_MOVED",
                f"The branch {branch} has commits that this task's files lack, and a push is "
                f"never forced. Continue the task with {branch} as workspace.git.ref, or name "
                "another branch in publish.branch.",
            )
        if ran.exit.code:
            raise push_failure(self.journal, source, ran)
        return ran.stdout.decode()

    def _variables(self) -> dict[str, str]:
        state, mask, publish = self.journal.state, self.journal.masker.text, self.request.publish
        author = AUTHOR.fullmatch(publish.author or DEFAULT_AUTHOR)
        assert author
        return {
            "BRANCH": publish.branch,
            "BASE": state.base_commit,
            "INCLUDED": " ".join(state.included_commits),
            "MESSAGE": commit_message(mask(publish.message), mask(self.request.goal)),
            **{f"GIT_{role}_NAME": mask(author["name"]) for role in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{role}_EMAIL": mask(author["email"]) for role in ("AUTHOR", "COMMITTER")},
        }


def commit_message(given: str, goal: str) -> str:
    if message := given.replace("\r\n", "\n").removeprefix("\ufeff").strip():
        return message
    line = goal.removeprefix("\ufeff").strip().partition("\n")[0][: SUBJECT_CHARS * 2]
    line = "".join(each if each.isprintable() else " " for each in line)
    return next(iter(textwrap.wrap(line, SUBJECT_CHARS)), "Apply the agent's patch")
