"""The sandbox service as a process."""

import argparse
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from importlib.util import find_spec

from sandbox_service.api.checkpoints import CheckpointApi
from sandbox_service.api.code import CodeApi
from sandbox_service.api.commands import run_request
from sandbox_service.api.fetch import FetchApi
from sandbox_service.api.files import FileApi
from sandbox_service.api.previews import PreviewApi
from sandbox_service.api.sandboxes import SandboxApi
from sandbox_service.api.usage import UsageApi
from sandbox_service.drivers.base import Driver
from sandbox_service.drivers.docker.driver import DockerDriver
from sandbox_service.egress.gate import Gate
from sandbox_service.egress.upstream import UpstreamProxies
from sandbox_service.instance import Instance
from sandbox_service.lifecycle.registry import SandboxRegistry
from sandbox_service.metrics import serve_metrics
from sandbox_service.previews.server import PreviewServer
from sandbox_service.previews.site import Site, configured_site
from sandbox_service.settings import SandboxSettings
from workcell._common.channels import DEFAULT_SANDBOX_ADDRESS
from workcell._server.gateway import Gateway
from workcell._server.logs import configure_logging
from workcell._server.masking import Masker
from workcell._server.serving import serving
from workcell._server.startup import Addresses, Service, run_service, service_parser
from workcell.errors import ConfigurationError
from workcell.sandbox.v1 import sandbox_pb2


def main(argv: list[str]) -> int:
    options = service_parser("sandbox", DEFAULT_SANDBOX_ADDRESS).parse_args(argv)
    return run_service("sandbox", _prepare, options)


def _prepare(options: argparse.Namespace, stack: ExitStack) -> Service:
    settings = SandboxSettings.load()
    if own_ca := settings.sandbox_tls_client_ca:
        settings = SandboxSettings.load(tls_client_ca=own_ca)
    token = settings.sandbox_service_token()
    proxies = settings.load_proxies()
    configure_logging(
        settings.log_level, Masker([token, *settings.secret_values(), *proxies.secrets])
    )
    if settings.sandbox_metrics_address:
        serve_metrics(settings.sandbox_metrics_address, plaintext=options.plaintext)
    site = configured_site(settings)
    instance = stack.enter_context(closing(Instance(settings, ephemeral=options.ephemeral)))
    driver = _new_driver(instance, settings)
    return _serve(options, settings, token, driver, instance, proxies, site)


def _new_driver(instance: Instance, settings: SandboxSettings) -> Driver:
    if settings.driver == "docker":
        return DockerDriver(instance, settings)
    if not find_spec("kubernetes_asyncio"):
        raise ConfigurationError(
            "WORKCELL_DRIVER=kubernetes needs the `kubernetes` extra. In Workcell's checkout, run: "
            'pip install ".[kubernetes]"'
        )
    from sandbox_service.drivers.kubernetes.driver import KubernetesDriver

    return KubernetesDriver(instance, settings)


@asynccontextmanager
async def _serve(
    options: argparse.Namespace,
    settings: SandboxSettings,
    token: str,
    driver: Driver,
    instance: Instance,
    proxies: UpstreamProxies,
    site: Site | None,
) -> AsyncIterator[Addresses]:
    of_host = driver.host_networks if settings.egress_ask_engine else None
    gate = Gate(settings, instance.key_for("the certificate authority"), of_host, proxies)
    run_command = partial(run_request, settings=settings)
    sandboxes = SandboxRegistry(driver, instance, gate, settings, run_command)
    previews = PreviewServer(sandboxes, instance, site)
    await sandboxes.start()
    try:
        gateway = Gateway(
            sandbox_pb2.DESCRIPTOR.services_by_name["SandboxService"],
            [
                SandboxApi(sandboxes, settings),
                CheckpointApi(sandboxes),
                CodeApi(sandboxes, instance, settings),
                FileApi(sandboxes),
                FetchApi(gate),
                UsageApi(sandboxes),
                PreviewApi(sandboxes, previews, settings),
            ],
            token,
            settings,
        )
        async with (
            previews.serving(settings, plaintext=options.plaintext),
            serving(gateway, options.listen, settings, plaintext=options.plaintext) as address,
        ):
            yield {"listening": address}
            sandboxes.interrupt()
    finally:
        await sandboxes.close()
