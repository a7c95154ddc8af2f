"""Computation whose size a caller chooses, kept off the event loop and away from other tenants."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import structlog

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Masking this much takes less time than handing the work to a thread.
INLINE_CHARS = 4096
TIME_SLICE_SECONDS = 0.01
# Starting a thread costs more than most work does.
MIN_THREAD_SECONDS = 10

# A thread ends when its tenant has no more work for it, but not before `MIN_THREAD_SECONDS`.
_executors: WeakValueDictionary[str, ThreadPoolExecutor] = WeakValueDictionary()
_this_thread = threading.local()


async def offload(work: Callable[[*Arguments], T], *arguments: *Arguments, tenant: str = "") -> T:
    """Runs it in the tenant's one thread, so that a tenant's backlog delays only that tenant.

    The tenant is by default the one that the present call or task is for.
    """
    tenant = tenant or structlog.contextvars.get_contextvars().get("tenant", "")
    loop = asyncio.get_running_loop()
    if not (executor := _executors.get(tenant)):
        executor = _executors[tenant] = ThreadPoolExecutor(1, f"tenant-{tenant}")
        loop.call_later(MIN_THREAD_SECONDS, lambda _kept: None, executor)
    context = contextvars.copy_context()

    def run(_kept_even_if_the_caller_hangs_up: object) -> T:
        _this_thread.slice_ends = time.monotonic() + TIME_SLICE_SECONDS
        return context.run(work, *arguments)

    return await loop.run_in_executor(executor, run, executor)


async def offload_if_large(size: int, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For work whose cost grows only with that many characters or bytes."""
    return work(*arguments) if size <= INLINE_CHARS else await offload(work, *arguments)


async def offload_if_long(work: Callable[[str], T], text: str) -> T:
    return await offload_if_large(len(text), work, text)


def time_sliced(items: Iterable[T]) -> Iterator[T]:
    """For an offloaded loop over C calls that keep the interpreter's lock. It rests between slices.

    Another tenant's call needs that lock dozens of times, and would wait for one of them each time.
    """
    for item in items:
        if time.monotonic() > getattr(_this_thread, "slice_ends", float("inf")):
            time.sleep(TIME_SLICE_SECONDS)
            _this_thread.slice_ends = time.monotonic() + TIME_SLICE_SECONDS
        yield item
