"""The sandbox client for code that is not async. Each method waits for its async namesake.

Those run on one event loop in a thread of its own, so these work from any thread, and also where
a loop is already running, as in a notebook.
"""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, suppress
from functools import cache, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar

from workcell._client.commands import ABANDON_SECONDS, Command, Process
from workcell._client.connection import RECONNECT_SECONDS
from workcell._client.sandbox import Sandbox
from workcell._client.sandbox_client import SandboxClient
from workcell._common.channels import DEFAULT_SANDBOX_ADDRESS
from workcell.errors import ConfigurationError

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")
Owner = TypeVar("Owner", contravariant=True)
Outcome = TypeVar("Outcome", covariant=True)

_starting = threading.Lock()


@cache
def _loop() -> tuple[asyncio.AbstractEventLoop, int]:
    """The loop, and the process in which it runs."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="workcell", daemon=True).start()
    return loop, os.getpid()


def _wait(work: Awaitable[T]) -> T:
    ended = threading.Event()

    async def run() -> T:
        try:
            return await work
        finally:
            ended.set()

    with _starting:
        loop, pid = _loop()
    if pid != os.getpid():  # A fork has neither the loop's thread nor gRPC's.
        raise ConfigurationError(
            "This process was forked from one that had used a blocking client, so it can't use "
            "one. Use threads, or multiprocessing's start method 'spawn'."
        )
    future = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        return future.result()
    finally:
        if future.cancel():  # Ctrl-C, after which the call gets a moment to clear up
            ended.wait(ABANDON_SECONDS)


@contextmanager
def _entered(context: AbstractAsyncContextManager[T]) -> Iterator[T]:
    value = _wait(context.__aenter__())
    try:
        yield value
    finally:
        _wait(context.__aexit__(None, None, None))


class _Blocking(Generic[Inner]):
    def __init__(self, inner: Inner) -> None:
        self._inner = inner


class _Method(Protocol[Owner, P, Outcome]):
    # A Callable can't say that the first parameter has a name, which `**fields` makes matter.
    def __call__(_, self: Owner, *args: P.args, **kwargs: P.kwargs) -> Outcome: ...


def _call(
    method: _Method[Inner, P, Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Blocking[Inner], P], T]:
    @wraps(method)
    def blocking(self: _Blocking[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _wait(method(self._inner, *args, **kwargs))

    return blocking


def _stream(
    method: _Method[Inner, P, AsyncGenerator[T]],
) -> Callable[Concatenate[_Blocking[Inner], P], Iterator[T]]:
    @wraps(method)
    def blocking(self: _Blocking[Inner], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self._inner, *args, **kwargs)

        async def step() -> T:  # On the loop, which then closes `items` if it is dropped.
            return await anext(items)

        with suppress(StopAsyncIteration):
            while True:
                yield _wait(step())

    return blocking


class BlockingProcess(_Blocking[Process]):
    stream = _stream(Process.stream)
    wait = _call(Process.wait)
    write = _call(Process.write)
    close_stdin = _call(Process.close_stdin)
    signal = _call(Process.signal)
    resize = _call(Process.resize)

    @property
    def id(self) -> str:
        return self._inner.id


class BlockingSandbox(_Blocking[Sandbox]):
    describe = _call(Sandbox.describe)
    keep_alive = _call(Sandbox.keep_alive)
    pause = _call(Sandbox.pause)
    resume = _call(Sandbox.resume)
    checkpoint = _call(Sandbox.checkpoint)
    delete = _call(Sandbox.delete)
    run = _call(Sandbox.run)
    stream = _stream(Sandbox.stream)
    signal = _call(Sandbox.signal)
    run_code = _call(Sandbox.run_code)
    stream_code = _stream(Sandbox.stream_code)
    interrupt_code = _call(Sandbox.interrupt_code)
    read_file = _call(Sandbox.read_file)
    download_file = _call(Sandbox.download_file)
    write_file = _call(Sandbox.write_file)
    edit_file = _call(Sandbox.edit_file)
    upload = _call(Sandbox.upload)
    upload_archive = _call(Sandbox.upload_archive)
    download_archive = _call(Sandbox.download_archive)
    list_directory = _call(Sandbox.list_directory)
    glob = _call(Sandbox.glob)
    grep = _call(Sandbox.grep)
    snapshot = _call(Sandbox.snapshot)
    diff = _call(Sandbox.diff)
    apply_patch = _call(Sandbox.apply_patch)
    read_snapshot = _call(Sandbox.read_snapshot)
    track_files = _call(Sandbox.track_files)
    file_use = _call(Sandbox.file_use)
    preview = _call(Sandbox.preview)

    @property
    def id(self) -> str:
        return self._inner.id

    def start(self, command: Command, exec_id: str = "", **fields: Any) -> BlockingProcess:
        return BlockingProcess(_wait(self._inner.start(command, exec_id, **fields)))

    def process(self, exec_id: str) -> BlockingProcess:
        return BlockingProcess(self._inner.process(exec_id))

    def forward_port(self, port: int, local_port: int = 0) -> AbstractContextManager[int]:
        return _entered(self._inner.forward_port(port, local_port))


class BlockingSandboxClient(_Blocking[SandboxClient]):
    """Takes the same arguments as SandboxClient. Close it, as with `with`."""

    run = _call(SandboxClient.run)
    sandboxes = _call(SandboxClient.sandboxes)
    checkpoints = _call(SandboxClient.checkpoints)
    get_checkpoint = _call(SandboxClient.get_checkpoint)
    delete_checkpoint = _call(SandboxClient.delete_checkpoint)
    usage = _call(SandboxClient.usage)
    fetch = _call(SandboxClient.fetch)

    def __init__(
        self,
        address: str = DEFAULT_SANDBOX_ADDRESS,
        *,
        token: str | None = None,
        tenant: str = "",
        plaintext: bool = False,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> None:
        async def open_client() -> SandboxClient:
            return SandboxClient(
                address,
                token=token,
                tenant=tenant,
                plaintext=plaintext,
                reconnect_seconds=reconnect_seconds,
            )

        super().__init__(_wait(open_client()))

    def close(self) -> None:
        _wait(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def create(self, *spec: Any, **fields: Any) -> BlockingSandbox:
        return BlockingSandbox(_wait(self._inner.create(*spec, **fields)))

    @contextmanager
    def sandbox(self, *spec: Any, **fields: Any) -> Iterator[BlockingSandbox]:
        with _entered(self._inner.sandbox(*spec, **fields)) as sandbox:
            yield BlockingSandbox(sandbox)

    def connect(self, sandbox_id: str) -> BlockingSandbox:
        return BlockingSandbox(_wait(self._inner.connect(sandbox_id)))
