"""The sandbox service as a process."""

import argparse
import asyncio
import os
import signal
import sys
import threading
from contextlib import closing

import uvloop

from sandbox_service.api.service import SandboxApi
from sandbox_service.drivers.docker.driver import DockerDriver
from sandbox_service.egress.gate import Gate
from sandbox_service.instance import Instance
from sandbox_service.lifecycle.registry import SandboxRegistry
from sandbox_service.metrics import serve_metrics
from sandbox_service.settings import SandboxSettings
from workcell._common.channels import DEFAULT_SANDBOX_ADDRESS
from workcell._common.tracing import tracing
from workcell._server.gateway import Gateway
from workcell._server.logs import configure_logging
from workcell._server.masking import Masker
from workcell._server.serving import serving, until_stopped
from workcell.errors import WorkcellError
from workcell.sandbox.v1 import sandbox_pb2


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("workcell sandbox", description="Runs the sandbox service.")
    parser.add_argument("--listen", default=DEFAULT_SANDBOX_ADDRESS, metavar="ADDR")
    parser.add_argument("--plaintext", action="store_true", help="no TLS, even off loopback")
    parser.add_argument(
        "--ephemeral", action="store_true", help="stop when stdin closes, and leave nothing behind"
    )
    options = parser.parse_args(argv)
    try:
        settings = SandboxSettings.load()
        if own_ca := settings.sandbox_tls_client_ca:
            settings = SandboxSettings.load(tls_client_ca=own_ca)
        token = settings.sandbox_service_token()
        configure_logging(settings.log_level, Masker([token, *settings.secret_values()]))
        if settings.sandbox_metrics_address:
            serve_metrics(settings.sandbox_metrics_address, plaintext=options.plaintext)
        with (
            closing(Instance(settings, ephemeral=options.ephemeral)) as instance,
            tracing("workcell-sandbox"),
        ):
            uvloop.run(_serve(options, settings, token, DockerDriver(instance, settings), instance))
    except WorkcellError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


async def _serve(
    options: argparse.Namespace,
    settings: SandboxSettings,
    token: str,
    driver: DockerDriver,
    instance: Instance,
) -> None:
    stopped = asyncio.create_task(until_stopped())
    of_host = driver.host_networks if settings.egress_ask_engine else None
    gate = Gate(settings, instance.key_for("the certificate authority"), of_host)
    sandboxes = SandboxRegistry(driver, instance, gate, settings)
    await sandboxes.start()
    try:
        gateway = Gateway(
            sandbox_pb2.DESCRIPTOR.services_by_name["SandboxService"],
            [SandboxApi(sandboxes, gate, settings)],
            token,
            settings,
        )
        async with serving(
            gateway, options.listen, settings, plaintext=options.plaintext
        ) as address:
            print(f"listening on {address}", flush=True)
            if options.ephemeral:
                threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
            await stopped
            sandboxes.interrupt()
    finally:
        await sandboxes.close()


def _stop_when_stdin_closes() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
