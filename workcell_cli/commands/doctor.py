"""`workcell doctor`."""

import argparse
import asyncio
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from pathlib import Path

from agent_service.model.endpoint import Endpoint
from agent_service.settings import AgentSettings
from workcell._client.client import Client
from workcell._client.git import git
from workcell._client.launcher import private_services
from workcell.errors import ConfigurationError, WorkcellError
from workcell_cli.arguments import FAILED, Parser
from workcell_cli.network_checks import Check, network_checks
from workcell_cli.signals import run_command
from workcell_cli.terminal import readable

MODEL_SECONDS = 15


def main(argv: list[str]) -> int:
    parser = Parser("doctor", "Tries what a task needs, at no cost. Exits with 1 if a part fails.")
    parser.add_server("check this agent service and its token instead")
    parser.add_argument(
        "--url",
        action="append",
        default=[],
        help="also try to reach this from a sandbox, such as your package mirror; may be repeated",
    )
    options = parser.parse_args(argv)
    if options.server and options.url:
        parser.error("--url tries this machine's settings, so it can't go with --server")
    checks: list[tuple[str, Check]] = [("server", partial(_server, options))]
    if not options.server:
        checks = [("settings", _settings), ("git", _git), ("model", _model), ("sandbox", _sandbox)]
        checks += network_checks(options.url)

    async def check_all(_: object) -> int:
        code = 0
        for name, check in checks:
            try:
                verdict, detail = "ok", await check()
            except WorkcellError as error:
                verdict, detail, code = "FAIL", str(error), FAILED
            print(readable(f"{verdict:6}{name:10}{detail}"), flush=True)
        return code

    return run_command(check_all)


async def _settings() -> str:
    settings = AgentSettings.load()
    settings.operator_token()
    return f"the data folder is {settings.data_dir}"


async def _git() -> str:
    return (await asyncio.to_thread(git, Path("/"), "version")).decode().strip()


async def _model() -> str:
    settings = AgentSettings.load()
    async with aclosing(Endpoint(settings, "model")) as endpoint:
        url, model = endpoint.base_url, settings.primary_model
        if await endpoint.catalog.is_unknown(model):
            raise ConfigurationError(f"{url} has no model {model}. Check WORKCELL_PRIMARY_MODEL.")
        # OpenRouter lists its models to anyone, so only /key tests the key.
        path = "/key" if endpoint.catalog.is_openrouter else "/models"
        try:
            async with (
                asyncio.timeout(MODEL_SECONDS),
                endpoint.connections.request("GET", path) as response,
            ):
                status = response.status_code
        except OSError as error:
            raise ConfigurationError(
                f"Can't reach {url} ({str(error) or 'timed out'}). Check WORKCELL_MODEL_BASE_URL."
            ) from None
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise ConfigurationError(f"{url} refuses the key. Check {endpoint.key_variable}.")
    if status != HTTPStatus.OK:
        raise ConfigurationError(f"{url}{path} answers {status}. Check WORKCELL_MODEL_BASE_URL.")
    return f"{model} at {url}"


async def _sandbox() -> str:
    async with private_services(agent=False) as services, services.sandbox_client() as client:
        done = await client.run("id -u")
    if done.exit.code:
        raise ConfigurationError(f"A command fails there: {done.stderr.decode(errors='replace')}")
    return f"a container ran a command as user {done.stdout.decode(errors='replace').strip()}"


async def _server(options: argparse.Namespace) -> str:
    async with Client(options.server, plaintext=options.plaintext) as client:
        await anext(client.tasks(), None)
    return f"{options.server} accepts the token"
