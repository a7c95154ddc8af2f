"""`workcell health`."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from workcell._common.channels import DEFAULT_AGENT_ADDRESS, open_channel
from workcell._server.health import CAUSE_TRAILER
from workcell.settings import Settings
from workcell_cli.arguments import FAILED, Parser
from workcell_cli.terminal import notify

TIMEOUT_SECONDS = 10
DESCRIPTION = """\
Exits with 0 if the service is serving, and with 1 if not. It needs no token, and
uses the WORKCELL_TLS_* settings as any caller does."""


def main(argv: list[str]) -> int:
    parser = Parser("health", DESCRIPTION)
    parser.add_server("either service (%(default)s)", DEFAULT_AGENT_ADDRESS)
    options = parser.parse_args(argv)
    if problem := asyncio.run(health_problem(options.server, plaintext=options.plaintext)):
        notify(f"error: {options.server} is not serving: {problem}")
        return FAILED
    print("serving")
    return 0


async def health_problem(address: str, *, plaintext: bool) -> str:
    """Empty if there is none."""
    async with open_channel(address, Settings.load(), plaintext=plaintext) as channel:
        health: Any = health_pb2_grpc.HealthStub(channel)
        call = health.Check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_SECONDS)
        try:
            reply = await call
        except grpc.aio.AioRpcError as error:
            return str(error.details())
        cause = (await call.trailing_metadata()).get(CAUSE_TRAILER, "it is stopping")
    return "" if reply.status == reply.SERVING else str(cause)
