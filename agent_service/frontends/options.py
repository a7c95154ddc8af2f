"""The `--http` option. Nothing optional is imported unless it is given."""

import argparse
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agent_service.api.console import ConsoleApi
from agent_service.extras import require_extra
from agent_service.settings import DEFAULT_HTTP_ADDRESS, HttpSettings
from workcell._server.gateway import Gateway


def add_http_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--http",
        nargs="?",
        const=DEFAULT_HTTP_ADDRESS,
        metavar="ADDR",
        help="also serve HTTP, MCP, A2A and the console there (%(const)s)",
    )


@asynccontextmanager
async def open_frontends(
    gateway: Gateway, console: ConsoleApi, options: argparse.Namespace
) -> AsyncIterator[str | None]:
    """Gives their URL, if they were asked for."""
    if not options.http:
        yield None
        return
    require_extra("http", "--http")
    from agent_service.frontends.app import open_app
    from agent_service.frontends.console.app import with_console
    from agent_service.frontends.console.pages import ROOT
    from agent_service.frontends.server import serving_http

    settings = HttpSettings.load()
    async with open_app(gateway, settings) as api:
        app = with_console(api, gateway, console, settings)
        async with serving_http(app, options.http, settings, plaintext=options.plaintext) as url:
            own = re.sub(r"//(0\.0\.0\.0|\[::\]):", "//localhost:", url)
            console.url = (settings.http_public_url.rstrip("/") or own) + ROOT
            yield url
