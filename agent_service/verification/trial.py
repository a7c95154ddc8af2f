"""Tries a patch as the caller's CI would: the files, the patch, the setup, then the checks."""

import inspect
import shlex
from dataclasses import dataclass, replace
from functools import partial

from agent_service.journal.metadata import EventMetadata, Judgement
from agent_service.verification import commit
from agent_service.verification.checks import check_id, run_check
from agent_service.verification.judges import Judges, Originals, find_judges
from agent_service.workspace.cache import misses
from agent_service.workspace.cache.forks import Fork
from agent_service.workspace.cache.misses import CacheMissError, Miss
from agent_service.workspace.changes import Changes, changes_between, path_name, undo
from agent_service.workspace.choosing import Chosen, PatchedSetupError
from agent_service.workspace.patches import PathRules, read_patch
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.services import start_services
from agent_service.workspace.toolbox import PYTHON
from agent_service.workspace.workspace import Workspace
from workcell._common.retries import source_of
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

MAX_LISTED_FILES = 200

_COMMIT = shlex.join([*PYTHON, "-c", inspect.getsource(commit)])


class ProtectedChangeError(Exception):
    def __init__(self, paths: set[str]) -> None:
        self.paths = paths


async def try_patch(workspace: Workspace, *, with_originals: bool) -> None:
    """The outcome is in the journal."""
    name = workspace.state.trial + ("-originals" if with_originals else "")
    has_checks = bool(workspace.request.checks)

    async def work(source: Fork | Miss, fresh: Chosen) -> bool:
        try:
            finished = await _Trial(workspace, fresh, source, with_originals).go()
        except (ProtectedChangeError, PatchedSetupError):
            await workspace.provisioner.release(fresh.sandbox)
            raise
        await workspace.provisioner.release(fresh.sandbox)
        return finished

    async def in_fork(fork: Fork) -> bool:
        return await work(fork, await workspace.chooser.choose(fork, for_patch=True))

    async def attempt(purpose: str) -> bool:
        miss = misses.NO_ENTRY
        try:
            if has_checks:
                return await workspace.cache.with_cached(purpose, in_fork)
        except CacheMissError as error:
            miss = error.miss
        return await workspace.chooser.with_chosen(
            purpose, partial(work, miss), offline=True, for_patch=has_checks
        )

    # A setup that turns out to read the patch has left its secrets in that sandbox.
    for _ in range(2):
        record = workspace.state.setup_record
        if await attempt(name if not record or record.reads is not None else f"{name}-contained"):
            return


@dataclass
class _Trial:
    workspace: Workspace
    fresh: Chosen
    source: Fork | Miss
    """The cached setup that the sandbox has, or why it has none."""
    with_originals: bool

    @property
    def sandbox(self) -> SandboxHandle:
        return self.fresh.sandbox

    async def go(self) -> bool:
        """False if it has to start again, with the setup contained."""
        request, state, setup = self.workspace.request, self.workspace.state, self.workspace.setup
        changes = await self._changes()
        if not request.checks:
            return True
        is_contained = not setup.is_independent_of(self.fresh, changes)
        if isinstance(self.source, Fork):
            await self.workspace.cache.accept(self.source, self.fresh, changes)
        else:
            await self.workspace.cache.note_miss(self.fresh, self.source, is_contained=is_contained)
        reports = [state.untouched_reports[check_id(command)] for command in request.checks]
        judges = await find_judges(self.sandbox, self.fresh.base, request, reports)
        originals = await judges.originals(changes)
        changed_tests = originals.paths

        if is_contained:
            changed_tests |= await self._set_up_contained(changes, judges, originals)
        elif isinstance(self.source, Fork) or await setup.run_with_placeholders(
            self.fresh, changes
        ):
            await self._apply(changes, originals)
            await self._commit(changes)
        else:
            return False

        await start_services(self.workspace.journal, request, self.fresh, self._metadata())
        judgement = Judgement(
            changed_tests=sorted(changed_tests)[:MAX_LISTED_FILES],
            changed_programs=[
                paths[:MAX_LISTED_FILES]
                for paths in judges.changed_programs(changes.kinds, changed_tests)
            ],
            repeated=judges.checks_to_repeat(changed_tests),
            was_contained=is_contained,
        )
        await self._run_checks(judgement)
        return True

    async def _changes(self) -> Changes:
        """The agent's commands could have forged what their own sandbox said of the patch, so this
        one is asked, before any of the patch's code runs in it."""
        base, files = self.fresh.base, self.workspace.state.files
        patch = partial(read_patch, self.workspace.journal, files)
        patched = await self.sandbox.apply_patch(base, patch, snapshot_only=True) if files else base
        changes = await changes_between(self.sandbox, base, patched)
        if protected := set(filter(PathRules(self.workspace.request).is_protected, changes.kinds)):
            raise ProtectedChangeError(protected)
        return changes

    async def _apply(self, changes: Changes, originals: Originals) -> None:
        if changes.kinds:
            patch = partial(read_patch, self.workspace.journal, self.workspace.state.files)
            await self.sandbox.apply_patch(changes.base, patch, operation_id="patch")
        await self._put_back(changes, originals, "originals")

    async def _put_back(self, changes: Changes, originals: Originals, key: str) -> None:
        if not self.with_originals:
            return
        if originals.whole:
            await undo(self.sandbox, changes.to, changes.base, originals.whole, key)
        for number, (path, content) in enumerate(sorted(originals.spliced.items())):
            request = sandbox_pb.WriteFileRequest(path=path, operation_id=f"{key}-{number}")
            await self.sandbox.write_file(request, source_of(content))

    async def _commit(self, changes: Changes) -> None:
        if changes.kinds:
            await self._with_paths("commit", _COMMIT, changes.raw_paths)

    async def _with_paths(self, key: str, script: str, paths: list[bytes]) -> None:
        """Gives the script the paths on its input. They can be more than a request may hold."""
        listing = f"/tmp/.workcell-{key}"
        request = sandbox_pb.WriteFileRequest(
            path=listing, operation_id=f"{key}-paths", allow_outside_workspace=True
        )
        await self.sandbox.write_file(request, source_of(b"\0".join([*paths, b""])))
        command = f"exec <{listing}; rm {listing}\n{script}"
        await self.sandbox.capture(sandbox_pb.ExecRequest(exec_id=key, command=command))

    async def _set_up_contained(
        self, changes: Changes, judges: Judges, originals: Originals
    ) -> set[str]:
        """Gives the tests that the setup wrote, and that the untouched one did not."""
        sandbox, state, setup = self.sandbox, self.workspace.state, self.workspace.setup
        await setup.refuse_copied_secrets()
        hosts = await setup.download_hosts(self.fresh)
        await self._apply(changes, originals)
        before = (await sandbox.snapshot(operation_id="patched")).snapshot_id
        await sandbox.track_files()
        await self._commit(changes)
        await setup.run_contained(self.fresh, hosts, self._metadata())
        use = await sandbox.file_use()

        usual = state.setup_record.written if state.setup_record else []
        files, folders = set(usual), tuple(path for path in usual if path.endswith("/"))

        def is_unusual(path: bytes) -> bool:
            return path_name(path) not in files and not path_name(path).startswith(folders)

        added = [p for p in use.created_paths if is_unusual(p) and judges.is_judge(path_name(p))]
        if added and self.with_originals:
            await self._with_paths("remove", "xargs -0 rm -f --", added)
        if not (edited := [path_name(path) for path in use.changed_paths if is_unusual(path)]):
            return set(map(path_name, added))
        after = (await sandbox.snapshot(paths=edited, operation_id="set-up")).snapshot_id
        edits = await changes_between(sandbox, before, after)
        kinds = {path: edits.kinds[path] for path in edited if path in edits.kinds}
        edits = replace(edits, kinds=kinds)  # with many paths, the snapshot takes all
        rewritten = await judges.originals(edits)
        await self._put_back(edits, rewritten, "originals-again")
        return rewritten.paths | set(map(path_name, added))

    async def _run_checks(self, judgement: Judgement) -> None:
        state, checks = self.workspace.state, self.workspace.request.checks
        indexes = list(range(len(checks)))
        if self.with_originals:
            indexes = state.trials[state.trial].judgement.repeated
        for index in indexes:
            metadata = self._metadata()
            metadata.key = f"{state.trial}-{'original-' * self.with_originals}check-{index + 1}"
            metadata.judgement = None if self.with_originals or index else judgement
            check, _ = await run_check(
                self.workspace, self.sandbox, metadata.key, checks[index], is_patched=True
            )
            check.round = [*state.trials, state.trial].index(state.trial)
            check.with_original_tests = self.with_originals
            await self.workspace.journal.append(pb.Event(check=check), metadata)

    def _metadata(self) -> EventMetadata:
        return EventMetadata(trial=self.workspace.state.trial, with_originals=self.with_originals)
