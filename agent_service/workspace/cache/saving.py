"""Makes an entry of a sandbox in which the setup has just run."""

from agent_service.journal.metadata import SetupRecord
from agent_service.workspace.cache import misses
from agent_service.workspace.cache.calling import call
from agent_service.workspace.cache.entries import Entries, Facts
from agent_service.workspace.cache.keys import Keys
from agent_service.workspace.cache.misses import CacheMissError
from agent_service.workspace.cache.programs import downloads, inventory, traces
from agent_service.workspace.choosing import Chosen


async def save(fresh: Chosen, keys: Keys, record: SetupRecord, entries: Entries) -> str:
    """Gives its checkpoint's id. Raises `CacheMissError` if the setup left more than files."""
    if record.killed_processes:
        raise CacheMissError(misses.PROCESSES_LEFT)
    if await call(fresh.sandbox, "memory", traces.has_shared_memory):
        raise CacheMissError(misses.SHARED_MEMORY)
    await Facts(record=record, depends_on=await _depends_on(fresh, record)).write(fresh.sandbox)
    has_downloads = await call(fresh.sandbox, "downloads", downloads.has_any)
    return await entries.add(keys, has_downloads=has_downloads)


async def _depends_on(fresh: Chosen, record: SetupRecord) -> dict[str, str] | None:
    if (reads := record.reads) is None:
        return None
    more = await call(fresh.sandbox, "looked-at", traces.looked_at, fresh.setup.commands, reads)
    if more is None:
        return None
    return await call(fresh.sandbox, "reads", inventory.fingerprints, sorted({*reads, *more}))
