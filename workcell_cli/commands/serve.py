"""`workcell serve`."""

import argparse
import asyncio
from contextlib import AsyncExitStack

from agent_service.frontends.options import add_http_option
from workcell._client.processes import listening_address, sandbox_environment, service_process
from workcell._common.channels import DEFAULT_AGENT_ADDRESS, DEFAULT_SANDBOX_ADDRESS, is_local
from workcell.errors import ConfigurationError
from workcell.settings import read_environment
from workcell_cli.arguments import COULD_NOT_START, FAILED, Parser
from workcell_cli.commands.health import health_problem
from workcell_cli.signals import Stop, run_command
from workcell_cli.terminal import notify

DESCRIPTION = """\
Runs the agent service and the sandbox service, as two processes, until one stops.
Unfinished tasks go on at the next start. Other options are those of `workcell agent`."""


def main(argv: list[str]) -> int:
    parser = Parser("serve", DESCRIPTION)
    parser.add_argument(
        "--listen", default=DEFAULT_AGENT_ADDRESS, metavar="ADDR", help="the agent's (%(default)s)"
    )
    parser.add_argument(
        "--sandbox-listen",
        metavar="ADDR",
        help=f"the sandbox service's ({DEFAULT_SANDBOX_ADDRESS}; a free port if --listen is given)",
    )
    parser.add_argument("--plaintext", action="store_true", help="serve any address without TLS")
    add_http_option(parser)
    options, for_agent = parser.parse_known_args(argv)
    for_agent += ["--http", options.http] if options.http else []
    if not options.sandbox_listen:
        usual = options.listen == DEFAULT_AGENT_ADDRESS
        options.sandbox_listen = DEFAULT_SANDBOX_ADDRESS if usual else "127.0.0.1:0"
    return run_command(lambda stop: _serve(options, for_agent, stop))


async def _serve(options: argparse.Namespace, for_agent: list[str], stop: Stop) -> int:
    """A service that can't start has said why on the standard error that it shares with us."""
    environment = sandbox_environment(read_environment())
    # It serves TLS just when the agent, by the same settings, will reach it so.
    is_plain = options.plaintext or (
        is_local(options.sandbox_listen) and not environment.get("WORKCELL_TLS_CA")
    )
    if is_plain and environment.get("WORKCELL_SANDBOX_TLS_CLIENT_CA"):
        raise ConfigurationError("Mutual TLS needs WORKCELL_TLS_CA, and no --plaintext.")
    if is_plain:
        environment = {k: v for k, v in environment.items() if not k.startswith("WORKCELL_TLS_")}
    plaintext = ["--plaintext"] if options.plaintext else []
    async with AsyncExitStack() as stack:
        sandbox = await stack.enter_async_context(
            service_process(
                "sandbox", "--listen", options.sandbox_listen, *plaintext, env=environment
            )
        )
        if not (sandbox_address := await listening_address(sandbox)):
            return COULD_NOT_START
        if not is_plain and (problem := await health_problem(sandbox_address, plaintext=False)):
            raise ConfigurationError(
                f"The agent service could not reach the sandbox service at {sandbox_address}. "
                f"Check WORKCELL_TLS_CA, and set WORKCELL_TLS_SERVER_NAME if the certificate does "
                f"not name that host. ({problem})"
            )
        for_agent += ["--listen", options.listen, "--sandbox", sandbox_address, *plaintext]
        agent = await stack.enter_async_context(service_process("agent", *for_agent))
        if not (address := await listening_address(agent)):
            return COULD_NOT_START
        with stop.deferred():
            print(f"listening on {address}", flush=True)
            if options.http and agent.stdout:
                print((await agent.stdout.readline()).decode(), end="", flush=True)
            notify(f"The sandbox service listens on {sandbox_address}.")
            endings = [asyncio.create_task(x.wait()) for x in (stop.requested, agent, sandbox)]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if stop.requested.is_set():
            return 0
        notify(f"error: The {'sandbox' if agent.returncode is None else 'agent'} service stopped.")
        return FAILED
