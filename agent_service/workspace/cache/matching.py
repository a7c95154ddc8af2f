"""Finds the entry whose setup would have done just the same on a task's untouched workspace."""

from collections.abc import Mapping
from dataclasses import dataclass

from agent_service.workspace.cache import misses
from agent_service.workspace.cache.calling import call
from agent_service.workspace.cache.entries import Entry, Facts
from agent_service.workspace.cache.keys import Keys
from agent_service.workspace.cache.misses import CacheMissError, Miss
from agent_service.workspace.cache.programs import inventory
from agent_service.workspace.provision import Provisioner, Untouched
from agent_service.workspace.sandbox_connection import SandboxLostError

# Each costs a sandbox, in which to read what its setup depended on.
MAX_CANDIDATES = 3


@dataclass(frozen=True)
class Matcher:
    _provisioner: Provisioner
    _unusable: Mapping[str, Miss]
    """By checkpoint: those that the task has tried in vain."""

    async def match(
        self, fresh: Untouched, keys: Keys, entries: list[Entry], *, offline: bool
    ) -> Entry:
        """Raises `CacheMissError`, which says why the nearest entry does not serve."""
        same_recipe = [each for each in entries if each.keys.recipe == keys.recipe]
        same_layout = [each for each in same_recipe if each.keys.layout == keys.layout]
        usable = [each for each in same_layout if not self._fault(each)]
        if exact := next((each for each in usable if each.keys.content == keys.content), None):
            return exact
        reasons = []
        for entry in usable[:MAX_CANDIDATES]:
            if not (miss := await self._difference(fresh, entry, offline)):
                return entry
            reasons.append(miss)
        reasons += filter(None, map(self._fault, same_layout))
        reasons += [misses.LAYOUT_CHANGED for _ in same_recipe]
        reasons += [misses.SETTINGS_CHANGED for e in entries if e.keys.project == keys.project]
        raise CacheMissError(next(iter(reasons), misses.NO_ENTRY))

    def _fault(self, entry: Entry) -> Miss | None:
        return misses.EXPIRED if entry.is_expired else self._unusable.get(entry.checkpoint_id)

    async def _difference(self, fresh: Untouched, entry: Entry, offline: bool) -> Miss | None:
        """If there is none its fork stays, and a repeat of the request for it gets that one."""
        # Tasks that each hold a sandbox must not all wait for a second.
        fork = await self._provisioner.fork(
            fresh.purpose, entry.checkpoint_id, offline=offline, may_wait=False
        )
        miss: Miss | None = misses.ANY_FILE_COUNTS
        try:
            if (theirs := (await Facts.read(fork)).depends_on) is not None:
                key = f"compare-{entry.checkpoint_id}"
                ours = await call(fresh.sandbox, key, inventory.fingerprints, list(theirs))
                changed = [name for name in theirs if ours.get(name) != theirs[name]]
                miss = misses.was_read(changed) if changed else None
        except SandboxLostError:  # if it is the fresh one, its next call finds that out
            miss = misses.MISMATCH
        finally:
            if miss:
                await self._provisioner.release(fork)
        return miss
