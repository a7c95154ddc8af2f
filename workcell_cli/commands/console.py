"""`workcell console`."""

import argparse
import asyncio
import os
import sys
import threading
import webbrowser

from workcell._client.client import Client
from workcell._client.launcher import private_services
from workcell._common.channels import DEFAULT_AGENT_ADDRESS
from workcell_cli.arguments import Parser, duration
from workcell_cli.signals import Stop, run_command
from workcell_cli.tables import local_time
from workcell_cli.terminal import notify

OPEN_SECONDS = 5
DESCRIPTION = f"""\
Prints a link that signs one browser in to the web console, once, and opens it.
Without --server, it uses the server at {DEFAULT_AGENT_ADDRESS}. If none is there, it
runs a private instance until Ctrl-C, and that instance's tasks end with it."""


def main(argv: list[str]) -> int:
    parser = Parser("console", DESCRIPTION)
    parser.add_argument("--tenant", default="", help="sign in as this tenant, for the operator")
    parser.add_argument("--ttl", type=duration, metavar="DURATION", help="the link's life (10m)")
    parser.add_argument("--no-open", action="store_true", help="only print the link")
    parser.add_server("the agent service, which must have --http")
    options = parser.parse_args(argv)
    return run_command(lambda stop: _console(options, stop))


async def _console(options: argparse.Namespace, stop: Stop) -> int:
    link = {"tenant": options.tenant, "ttl": options.ttl, "opens": not options.no_open}
    if options.server or await _is_listening(DEFAULT_AGENT_ADDRESS):
        address = options.server or DEFAULT_AGENT_ADDRESS
        async with Client(address, plaintext=options.plaintext) as client:
            await show_link(client, **link)
        return 0
    notify(f"No server is at {DEFAULT_AGENT_ADDRESS}, so a private instance starts.")
    async with private_services(http=True) as services, services.client() as client:
        await show_links_until(stop, client, **link)
    return 0


async def show_link(client: Client, *, opens: bool, **fields: object) -> None:
    link = await client.create_console_link(**fields)
    print(link.url, flush=True)
    notify(f"The link signs in once, and works until {local_time(link.expire_time)}.")
    if opens and _has_display():
        # Some browsers return only when they are closed.
        opening = threading.Thread(target=webbrowser.open, args=[link.url], daemon=True)
        opening.start()
        await asyncio.to_thread(opening.join, OPEN_SECONDS)


async def show_links_until(stop: Stop, client: Client, *, opens: bool, **fields: object) -> None:
    """Nobody knows a private instance's token, so a link is the only way in."""
    loop, entered = asyncio.get_running_loop(), asyncio.Event()

    def read() -> None:
        if os.read(sys.stdin.fileno(), 4096):
            entered.set()
        else:
            loop.remove_reader(sys.stdin)

    async def links() -> None:
        while await entered.wait():
            entered.clear()
            await show_link(client, opens=False, **fields)

    await show_link(client, opens=opens, **fields)
    if sys.stdin.isatty():
        loop.add_reader(sys.stdin, read)
        notify("Press Enter for another link.")
    with stop.deferred():
        notify("Ctrl-C stops the console, and deletes its tasks.")
        showing = asyncio.create_task(links())
        await stop.requested.wait()
        showing.cancel()


async def _is_listening(address: str) -> bool:
    """Not whether it is healthy: a server with a full disk is the one to look at."""
    host, _, port = address.rpartition(":")
    try:
        _, writer = await asyncio.open_connection(host, int(port))
    except OSError:
        return False
    writer.close()
    return True


def _has_display() -> bool:
    """Without one, `webbrowser` would hand the terminal to a text browser, which runs no script."""
    names = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    return sys.platform != "linux" or any(os.environ.get(name) for name in names)
