"""The `recall` tool, as a task's journal times it."""

import itertools
import math
import random
import statistics
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from sqlalchemy import text

from agent_service.store.accounts import Accounts
from agent_service.store.memories import Entry, Memories, Space
from agent_service.store.sqlite.database import DATABASE_FILE, SqliteDatabase
from benchmarks.measure import Figure, ms
from tests.support.stack import DONE, call, running_stack
from workcell._tenant_limits import TenantLimits

ENTRIES, PASSAGES, QUERIES = 10_000, 5000, 90
ENTRY_WORDS, PASSAGE_WORDS, QUERY_WORDS, VOCABULARY = 20, 120, 8, 5000
TARGET_SECONDS = 0.05
MODEL, DIMENSIONS = "local:Xenova/all-MiniLM-L6-v2", 384
SPACE = Space("operator", "bench")

_random = random.Random(0)
_WORDS = ["".join(_random.choices("bdfgklmnprstaeiou", k=6)) for _ in range(VOCABULARY)]
# Zipf's law, with no stop words taken out: most queries match most entries.
_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))


def _text(words: int) -> str:
    return " ".join(_random.choices(_WORDS, cum_weights=_WEIGHTS, k=words))


def _vector() -> list[float]:
    """A search takes as long whatever the vectors hold, and real ones would take minutes."""
    values = [_random.random() - 0.5 for _ in range(DIMENSIONS)]
    length = math.hypot(*values)
    return [value / length for value in values]


async def _fill(path: Path) -> None:
    database = SqliteDatabase(path)
    memories = Memories(database, Accounts(database, lambda _: TenantLimits()))
    entries = [Entry(str(number), _text(ENTRY_WORDS)) for number in range(ENTRIES)]
    journal = [_text(PASSAGE_WORDS) for _ in range(PASSAGES)]
    await database.migrate()
    await database.change(text("PRAGMA foreign_keys=OFF"))  # the journal has no task
    await database.run(lambda connection: memories.write(connection, SPACE, "", entries, journal))
    await memories.set_vectors(SPACE, MODEL, {entry.key: _vector() for entry in entries})
    await database.close()


async def recall() -> AsyncIterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        await _fill((folder := Path(name)) / DATABASE_FILE)
        for how, model in (("by words", ""), ("hybrid, with the query embedded locally", MODEL)):
            turns = [call("recall", query=_text(QUERY_WORDS)) for _ in range(QUERIES)]
            free = [turn | {"usage": {"cost": 0}} for turn in turns]
            async with running_stack(
                folder, {"WORKCELL_POOL_SIZE": 0}, WORKCELL_EMBEDDING_MODEL=model
            ) as stack:
                task = await stack.run([*free, DONE], memory=SPACE.name)
                results = task.assert_succeeded().of("tool_result")
            if not all('"entry"' in result.output for result in results):
                raise RuntimeError("A recall found nothing.")
            times = [result.duration.ToNanoseconds() / 1e9 for result in results]
            p50, p95 = statistics.median(times), statistics.quantiles(times, n=20)[-1]
            among = f"{ENTRIES:,} entries and {PASSAGES:,} passages of journals"
            measure = f"`recall` among {among}, {how}, p50 and p95"
            yield Figure(measure, f"{ms(p50)}, {ms(p95)}", "under 50 ms", p95 < TARGET_SECONDS)


BENCHMARKS = [recall]
