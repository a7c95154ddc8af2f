"""Serves a script file until it is stopped."""

import argparse
import asyncio
import signal
import sys

from workcell.errors import ConfigurationError
from workcell.testing.server import ScriptedModel


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description="A scripted stand-in for OpenRouter.")
    parser.add_argument("script", help="a JSON file of turns")
    parser.add_argument("--listen", default="127.0.0.1:0", metavar="ADDR", help="HOST:PORT")
    options = parser.parse_args(argv)
    try:
        model = ScriptedModel.from_file(options.script, listen=options.listen, max_recorded=0)
        asyncio.run(_serve(model))
    except ConfigurationError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


async def _serve(model: ScriptedModel) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with model:
        print(f"listening on {model.base_url}", flush=True)
        await stop.wait()
