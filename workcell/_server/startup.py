"""Runs a service as a process: its options, signals, traces and exit code."""

import argparse
import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack

import uvloop

from workcell._common.tracing import tracing
from workcell.errors import WorkcellError

Addresses = dict[str, str | None]
"""Printed as `KEY on ADDRESS` once the service is ready."""
Service = AbstractAsyncContextManager[Addresses]
Prepare = Callable[[argparse.Namespace, ExitStack], Service]
"""Does the blocking part of start-up. The stack is closed after the event loop."""


def service_parser(name: str, default_address: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"workcell {name}", description=f"Runs the {name} service.")
    parser.add_argument("--listen", default=default_address, metavar="ADDR")
    parser.add_argument("--plaintext", action="store_true", help="no TLS, even off loopback")
    parser.add_argument(
        "--ephemeral", action="store_true", help="stop when stdin closes, and leave nothing behind"
    )
    return parser


def run_service(name: str, prepare: Prepare, options: argparse.Namespace) -> int:
    try:
        with ExitStack() as stack:
            service = prepare(options, stack)
            with tracing(f"workcell-{name}"):
                uvloop.run(_serve_until_stopped(service, options.ephemeral))
    except WorkcellError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


async def _serve_until_stopped(service: Service, ephemeral: bool) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    if ephemeral:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    async with service as addresses:
        for key, address in addresses.items():
            if address:
                print(f"{key} on {address}", flush=True)
        await stopped.wait()


def _stop_when_stdin_closes() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
