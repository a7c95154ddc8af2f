"""The connection to Temporal, and how its failures reach callers."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError, TLSConfig

from agent_service.settings import AgentSettings
from workcell._common.channels import is_local, read_pem
from workcell.errors import ConfigurationError, UnavailableError

CALL_TIMEOUT = timedelta(seconds=10)


async def connect(settings: AgentSettings, *, plaintext: bool) -> Client:
    address, namespace = str(settings.temporal_address), settings.temporal_namespace
    secure = settings.temporal_tls
    if secure is None:
        secure = not (plaintext or is_local(address))
    tls = secure and TLSConfig(
        server_root_ca_cert=read_pem(settings.tls_ca),
        client_cert=read_pem(settings.tls_cert),
        client_private_key=read_pem(settings.tls_key),
    )
    try:
        client = await Client.connect(address, namespace=namespace, tls=tls)
        await check_namespace(client)
    except (RuntimeError, ValueError, RPCError) as error:
        raise ConfigurationError(
            f"Can't use Temporal at {address}, {'with' if secure else 'without'} TLS: "
            f"{' '.join(str(error).split()).rstrip('.')}. Check WORKCELL_TEMPORAL_ADDRESS, "
            "WORKCELL_TEMPORAL_NAMESPACE and WORKCELL_TEMPORAL_TLS."
        ) from None
    return client


async def check_namespace(client: Client) -> None:
    asking = DescribeNamespaceRequest(namespace=client.namespace)
    await client.workflow_service.describe_namespace(asking, timeout=CALL_TIMEOUT)


@contextmanager
def unavailable_on_failure() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        raise UnavailableError(
            "DISPATCH_UNAVAILABLE", f"Temporal did not take the call: {error.message}. Try again."
        ) from error
