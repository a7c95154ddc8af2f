"""Runs work in a worker process, which dies if the work takes too much time or memory.

It is for libraries that a few kilobytes of input can keep busy for years, or make fill the memory.
A thread can't be stopped, and C code in one may hold the interpreter's lock all the while.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar, TypeVarTuple, cast

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MAX_WORKERS = 4
MAX_MEMORY_BYTES = 512 * 1024 * 1024

# C code that gets no more memory ends by one of the last two.
_AT_A_LIMIT = (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV)
_threads = ThreadPoolExecutor(MAX_WORKERS, "isolation")
_own = threading.local()


class TooCostlyError(Exception):
    pass


def run_isolated(cpu_seconds: float, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Blocks, so call it through `offload`. Then no tenant has more than one of the workers.

    The work and its result are pickled, and the worker imports the work's module. The work must
    catch the errors that it expects.
    """
    job = pickle.dumps((cpu_seconds, partial(work, *arguments)))
    return cast(T, _threads.submit(_ask_worker, job).result())


def _ask_worker(job: bytes) -> object:
    """Each thread keeps a worker, since starting one takes a hundred times as long as most work."""
    worker: subprocess.Popen[bytes] | None = getattr(_own, "worker", None)
    if not worker or worker.poll() is not None:
        pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", __name__]
        # In a session of its own, Ctrl-C passes it by. It ends when its input closes.
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        _own.worker = worker
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
        worker.stdin.write(job)
        worker.stdin.flush()
        return pickle.load(worker.stdout)
    worker.communicate()
    if -worker.returncode in _AT_A_LIMIT:
        raise TooCostlyError
    raise RuntimeError(f"An isolated worker ended with {worker.returncode}.")


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is lower already, or macOS refuses it.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints is no result.
    while True:
        try:
            cpu_seconds, work = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        # Processor time, which a loaded machine doesn't use up. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            result = pickle.dumps(work())
        except (MemoryError, RecursionError):
            os.abort()
        signal.setitimer(signal.ITIMER_PROF, 0)
        results.write(result)
        results.flush()
        del work, result  # An idle worker would keep them.


if __name__ == "__main__":
    _serve()
