"""Decides, for each sandbox of a task, whether an earlier setup's result stands in for running it.

Each decision is an event with a key, so after a crash the same sandbox takes the same way.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import unquote

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.journal.metadata import CachedSetup, EventMetadata, SetupRecord
from agent_service.request_rules import has_setup
from agent_service.settings import AgentSettings
from agent_service.workspace.cache import misses
from agent_service.workspace.cache.calling import call
from agent_service.workspace.cache.entries import Entries
from agent_service.workspace.cache.forks import Fork, Forks, UnusableEntryError
from agent_service.workspace.cache.keys import Digest, KeyMaker, Keys
from agent_service.workspace.cache.matching import Matcher
from agent_service.workspace.cache.misses import CacheMissError, Miss, refusals_as_misses
from agent_service.workspace.cache.programs import origin
from agent_service.workspace.cache.saving import save
from agent_service.workspace.cache.seeding import best_donor, copy_downloads
from agent_service.workspace.cache.turns import Turns
from agent_service.workspace.changes import Changes, Kind
from agent_service.workspace.choosing import Chooser, Chosen
from agent_service.workspace.provision import Provisioner, Untouched
from agent_service.workspace.setup import Setup
from agent_service.workspace.toolbox import GIT
from workcell.agent import v1 as pb

T = TypeVar("T")


@dataclass(frozen=True)
class SharedCache:
    """What all tasks of one process share."""

    settings: AgentSettings
    digest: Digest
    turns: Turns = field(default_factory=Turns)


class _FoundError(Exception):
    """The plain sandbox has only served to find an entry."""


class SetupCache:
    def __init__(
        self,
        shared: SharedCache,
        journal: Journal,
        request: pb.RunTaskRequest,
        provisioner: Provisioner,
        chooser: Chooser,
        setup: Setup,
    ) -> None:
        self._shared = shared
        self._journal = journal
        self._state = journal.state
        self._request = request
        self._provisioner = provisioner
        self._chooser = chooser
        self._setup = setup
        self._keys = KeyMaker(request, shared.digest)
        self._forks = Forks(journal, provisioner)
        self._found: CachedSetup | None = None
        self._unusable: dict[str, Miss] = {}
        self._matcher = Matcher(provisioner, self._unusable)

    async def with_set_up(
        self, purpose: str, work: Callable[[Untouched, str], Awaitable[T]], *, offline: bool
    ) -> T:
        """The work gets the untouched files after the setup, and their snapshot."""

        async def from_entry(fork: Fork) -> T:
            await self._note_hit(fork)
            return await work(fork, fork.base)

        async def from_scratch(fresh: Chosen) -> T:
            return await work(fresh, await self._find_or_run(fresh, offline))

        while True:  # Each round that does not return rules out an entry.
            if (source := self._source) and not self._obstacle(purpose):
                with suppress(CacheMissError):
                    return await self._with_fork(purpose, source, from_entry, offline)
            with suppress(_FoundError):
                return await self._chooser.with_chosen(purpose, from_scratch, offline=offline)

    async def with_cached(self, purpose: str, work: Callable[[Fork], Awaitable[T]]) -> T:
        """For trying the patch. The work must call `accept`. It never runs the setup."""

        async def find(fresh: Chosen) -> Miss:
            with refusals_as_misses():
                keys, content = await self._keys.for_result(fresh, with_secrets=self._has_secrets)
            return await self._look_up(fresh, keys, content, offline=True)

        if miss := self._obstacle(purpose) or self._foreseen_miss():
            raise CacheMissError(miss)
        while True:
            if source := self._source:
                with suppress(UnusableEntryError):
                    return await self._with_fork(purpose, source, work, offline=True)
            with suppress(_FoundError):
                raise CacheMissError(await self._chooser.with_chosen(purpose, find, offline=True))

    async def accept(self, fork: Fork, chosen: Chosen, changes: Changes) -> None:
        """Raises `CacheMissError` unless the setup would do just the same on the patched files."""
        if miss := misses.for_patch(fork.facts.depends_on, changes):
            raise CacheMissError(miss)
        if not self._setup.is_independent_of(chosen, changes):
            raise CacheMissError(misses.PATCHED)
        await self._note_hit(fork)

    async def note_miss(self, fresh: Chosen, miss: Miss, *, is_contained: bool = True) -> None:
        """Call it before a setup runs, and before any patch. The sandbox may get downloads."""
        await self._note_miss(fresh, miss, f"{fresh.purpose}-cache-miss", is_contained)

    async def _note_miss(self, fresh: Chosen, miss: Miss, key: str, is_contained: bool) -> None:
        if not fresh.setup.commands or key in self._state.keys:
            return
        miss = misses.DISABLED if self._is_off else miss
        reused = False
        if miss != misses.DISABLED:
            with suppress(CacheMissError), refusals_as_misses():
                reused = await self._reuse_downloads(fresh, self._has_secrets and not is_contained)
        event = _event(pb.SETUP_CACHE_OUTCOME_MISS, miss)
        event.setup_cache.downloads_reused = reused
        await self._journal.append(event, EventMetadata(key=key))

    @property
    def _is_off(self) -> bool:
        return self._request.no_setup_cache or not self._shared.settings.setup_cache_entries

    @property
    def _has_secrets(self) -> bool:
        """Whether the setup gets them on the untouched files."""
        return not self._state.initial.base_is_patched

    @property
    def _source(self) -> CachedSetup | None:
        known = filter(None, [self._state.cached_setup, self._found])
        return next((each for each in known if each.checkpoint_id not in self._unusable), None)

    def _entries(self, fresh: Untouched) -> Entries:
        return Entries(fresh.sandbox, self._shared.settings)

    def _obstacle(self, purpose: str) -> Miss | None:
        """What rules out a look in the cache."""
        request, state = self._request, self._state
        if self._is_off:
            return misses.DISABLED
        begun = (f"{purpose}-{step}" for step in ("cache-miss", "cache-done", "setup-1"))
        if state.keys.intersection(begun) or not has_setup(request):
            return misses.NO_ENTRY
        return None

    def _foreseen_miss(self) -> Miss | None:
        """Saves starting a fork for a patch that is sure to miss. Only `accept` can say yes."""
        if not (record := self._state.setup_record):
            return misses.NO_ENTRY
        files = self._state.files.items()
        kinds = {unquote(path): Kind.ADDED if each.added else Kind.EDITED for path, each in files}
        if record.reads is None and kinds and not self._source:
            return misses.NO_ENTRY
        return misses.for_patch(record.reads, Changes("", "", kinds, []))

    async def _with_fork(
        self, purpose: str, source: CachedSetup, work: Callable[[Fork], Awaitable[T]], offline: bool
    ) -> T:
        try:
            return await self._forks.with_fork(purpose, source, work, offline=offline)
        except UnusableEntryError as error:
            self._unusable[source.checkpoint_id] = error.miss
            raise

    async def _find_or_run(self, fresh: Chosen, offline: bool) -> str:
        """Raises `_FoundError`, or else runs the setup and gives the snapshot after it."""
        if not fresh.setup.commands:
            return fresh.base
        purpose, known = fresh.purpose, self._state.keys
        # From then on the sandbox may hold anything. So may one that an earlier release began.
        done = f"{purpose}-cache-done"
        is_older = f"{purpose}-setup-1" in known and f"{purpose}-cache-miss" not in known
        if done not in known and not is_older:
            try:
                if self._is_off:
                    raise CacheMissError(misses.DISABLED)
                with refusals_as_misses():
                    found = await self._keys.for_result(fresh, with_secrets=self._has_secrets)
            except CacheMissError as error:
                await self._note_miss(fresh, error.miss, done, is_contained=False)
            else:
                return await self._in_turn(fresh, *found, offline=offline)
        return (await self._setup.run(fresh)).snapshot

    async def _in_turn(self, fresh: Chosen, keys: Keys, content: str, *, offline: bool) -> str:
        obstacle = self._obstacle(fresh.purpose)
        place = (self._journal.claim.tenant, fresh.sandbox.ref.address, keys.recipe)
        is_shared = not (obstacle or self._state.initial.base_is_patched)
        wanted = [(place, keys.layout), (place, keys.layout, keys.content)] if is_shared else []
        async with self._shared.turns.take(wanted) as turn:
            miss = obstacle or await self._look_up(fresh, keys, content, offline=offline)
            await self.note_miss(fresh, miss, is_contained=False)
            ban = await self._ban_on_storing(fresh)
            try:
                outcome = await self._setup.run(fresh, track=True)
            except TaskFailedError:
                turn.was_in_vain = True
                raise
            assert outcome.record
            turn.was_in_vain = not await self._store(fresh, keys, outcome.record, ban)
        return outcome.snapshot

    async def _look_up(self, fresh: Chosen, keys: Keys, content: str, *, offline: bool) -> Miss:
        """Raises `_FoundError`, or else says why the nearest entry does not serve."""
        try:
            with refusals_as_misses():
                entries = await self._entries(fresh).newest_first()
                entry = await self._matcher.match(fresh, keys, entries, offline=offline)
        except CacheMissError as error:
            return error.miss
        self._found = CachedSetup(
            checkpoint_id=entry.checkpoint_id,
            base=fresh.base,
            updated_content="" if entry.keys.content == keys.content else content,
        )
        await self._provisioner.release(fresh.sandbox)
        raise _FoundError

    async def _reuse_downloads(self, fresh: Chosen, with_secrets: bool) -> bool:
        entries = await self._entries(fresh).newest_first()
        if not any(each.has_downloads for each in entries):
            return False
        keys = await self._keys.for_downloads(fresh, with_secrets=with_secrets)
        donor = best_donor(entries, keys)
        return bool(donor and await copy_downloads(self._provisioner, donor, fresh))

    async def _ban_on_storing(self, fresh: Chosen) -> Miss | None:
        """Call it before the setup, which could rewrite git's history."""
        if self._state.initial.base_is_patched:
            return misses.PATCHED
        source = self._request.workspace
        if source.HasField("git") and not source.git.ref:  # no task can push to the default branch
            return None
        try:
            with refusals_as_misses():
                is_published = await call(fresh.sandbox, "origin", origin.is_published, [*GIT])
        except CacheMissError as error:
            return error.miss
        return misses.PATCHED if is_published else None

    async def _store(
        self, fresh: Chosen, keys: Keys, record: SetupRecord, ban: Miss | None
    ) -> bool:
        """Nothing else runs in the sandbox until this has written its event."""
        metadata = EventMetadata(key=f"{fresh.purpose}-cache-done")
        event = _event(pb.SETUP_CACHE_OUTCOME_STORED)
        try:
            if ban:
                raise CacheMissError(ban)
            with refusals_as_misses():
                checkpoint_id = await save(fresh, keys, record, self._entries(fresh))
            metadata.cached_setup = CachedSetup(checkpoint_id=checkpoint_id, base=fresh.base)
        except CacheMissError as error:
            event = _event(pb.SETUP_CACHE_OUTCOME_NOT_STORED, error.miss)
        await self._journal.append(event, metadata)
        return bool(metadata.cached_setup)

    async def _note_hit(self, fork: Fork) -> None:
        metadata = EventMetadata(key=f"{fork.purpose}-cache-hit", cached_setup=fork.source)
        metadata.setup_record = None if self._state.setup_record else fork.facts.record
        await self._journal.append(_event(pb.SETUP_CACHE_OUTCOME_HIT), metadata)


def _event(outcome: pb.SetupCacheOutcome.ValueType, why: Miss | None = None) -> pb.Event:
    reason, message = (why.reason, why.message) if why else ("", "")
    return pb.Event(setup_cache=pb.SetupCache(outcome=outcome, reason=reason, message=message))
