"""Computation whose size a caller chooses, kept off the event loop and away from other tenants."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import structlog

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Masking this much takes less time than handing the work to a thread.
INLINE_CHARS = 4096

# A thread ends when its tenant has no more work for it.
_executors: WeakValueDictionary[str, ThreadPoolExecutor] = WeakValueDictionary()


async def offload(work: Callable[[*Arguments], T], *arguments: *Arguments, tenant: str = "") -> T:
    """Runs it in the tenant's one thread, so that a tenant's backlog delays only that tenant.

    The tenant is by default the one that the present call or task is for.
    """
    tenant = tenant or structlog.contextvars.get_contextvars().get("tenant", "")
    executor = _executors.setdefault(tenant, ThreadPoolExecutor(1, f"tenant-{tenant}"))
    context = contextvars.copy_context()

    def run(_kept_even_if_the_caller_hangs_up: object) -> T:
        return context.run(work, *arguments)

    return await asyncio.get_running_loop().run_in_executor(executor, run, executor)


async def offload_if_long(work: Callable[[str], T], text: str) -> T:
    return work(text) if len(text) <= INLINE_CHARS else await offload(work, text)
