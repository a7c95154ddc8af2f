"""`recall`, as a task's journal times it, in a space that a task has filled with `remember`."""

import itertools
import random
import statistics
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks.measure import Figure, ms
from tests.reach.support import sql
from tests.support.stack import DONE, Stack, call, running_stack, together
from workcell.agent import v1 as pb

ENTRIES, ENTRIES_A_TASK, QUERIES = 10_000, 250, 100
ENTRY_WORDS, QUERY_WORDS, VOCABULARY = 20, 8, 5000
TARGET_SECONDS = 0.05
LOCAL_MODEL = "local:Xenova/all-MiniLM-L6-v2"

_random = random.Random(0)
_WORDS = ["".join(_random.choices("bdfgklmnprstaeiou", k=6)) for _ in range(VOCABULARY)]
# Zipf's law, with no stop words taken out: most queries match most entries.
_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))


def _text(words: int) -> str:
    return " ".join(_random.choices(_WORDS, cum_weights=_WEIGHTS, k=words))


async def _recall_seconds(stack: Stack, queries: int) -> list[float]:
    turns = [call("recall", query=_text(QUERY_WORDS)) for _ in range(queries)]
    task = await stack.run([*turns, DONE], memory="bench", budget=pb.Budget(max_steps=queries + 1))
    results = task.assert_succeeded().of("tool_result")
    if not all('"entry"' in result.output for result in results):
        raise RuntimeError("A recall found nothing.")
    return [result.duration.ToNanoseconds() / 1e9 for result in results]


async def _figure(stack: Stack, how: str) -> Figure:
    times = await _recall_seconds(stack, QUERIES)
    p50, p95 = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    measure = f"`recall` among {ENTRIES:,} entries, {how}, p50 and p95"
    return Figure(measure, f"{ms(p50)}, {ms(p95)}", "under 50 ms", p95 < TARGET_SECONDS)


async def recall() -> AsyncIterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        async with running_stack(Path(folder), {"WORKCELL_POOL_SIZE": 0}) as stack:
            for _ in range(ENTRIES // ENTRIES_A_TASK):
                calls = [call("remember", text=_text(ENTRY_WORDS)) for _ in range(ENTRIES_A_TASK)]
                (await stack.run([together(*calls), DONE], memory="bench")).assert_succeeded()
            yield await _figure(stack, "by words")
            await stack.agent.stop()
            stack.agent.environment["WORKCELL_EMBEDDING_MODEL"] = LOCAL_MODEL
            await stack.agent.start()
            while sql(stack, "SELECT 1 FROM memories WHERE vector IS NULL LIMIT 1"):
                await _recall_seconds(stack, 1)  # Each one embeds some more.
            yield await _figure(stack, "hybrid, with the query embedded locally")


BENCHMARKS = [recall]
