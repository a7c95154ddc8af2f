"""The connection to Temporal, and how its failures reach callers."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError, TLSConfig

from agent_service.settings import AgentSettings
from workcell._common.channels import check_tls_files, is_local, read_pem
from workcell.errors import ConfigurationError, UnavailableError
from workcell.settings import Settings

CALL_TIMEOUT = timedelta(seconds=10)

# By a name in the TLS library's error, what is wrong and its cure.
_TLS_FAULTS = {
    "UnknownIssuer": "Its certificate's authority is not trusted. Name that authority in "
    "WORKCELL_TEMPORAL_TLS_CA or WORKCELL_TLS_CA.",
    "NotValidForName": "Its certificate does not name that host. In WORKCELL_TEMPORAL_ADDRESS, "
    "name the server as its certificate does.",
    "Expired": "Its certificate has expired. Renew it, or correct this machine's clock.",
    "InvalidContentType": "It does not speak TLS. On a network that you trust, set "
    "WORKCELL_TEMPORAL_TLS=false.",
}


async def connect(settings: AgentSettings, *, plaintext: bool) -> Client:
    address, namespace = str(settings.temporal_address), settings.temporal_namespace
    tls = _tls(settings, plaintext=plaintext)
    try:
        client = await Client.connect(address, namespace=namespace, tls=tls or False)
        await check_namespace(client)
    except (RuntimeError, ValueError, RPCError) as error:
        raise ConfigurationError(
            f"Can't use Temporal at {address}, {'with' if tls else 'without'} TLS. "
            + _explain(" ".join(str(error).split()).rstrip("."), has_tls=bool(tls))
        ) from None
    return client


def _tls(settings: AgentSettings, *, plaintext: bool) -> TLSConfig | None:
    own = Settings(
        tls_ca=settings.temporal_tls_ca,
        tls_cert=settings.temporal_tls_cert,
        tls_key=settings.temporal_tls_key,
    )
    check_tls_files(own, "WORKCELL_TEMPORAL_TLS")
    is_trusted_network = plaintext or is_local(str(settings.temporal_address))
    by_default = own.tls_ca or own.tls_cert or not is_trusted_network
    if not (by_default if settings.temporal_tls is None else settings.temporal_tls):
        return None
    check_tls_files(settings)
    presented = own if own.tls_cert else settings
    return TLSConfig(
        server_root_ca_cert=read_pem(own.tls_ca or settings.tls_ca),
        client_cert=read_pem(presented.tls_cert),
        client_private_key=read_pem(presented.tls_key),
    )


def _explain(error: str, *, has_tls: bool) -> str:
    for name, explanation in _TLS_FAULTS.items():
        if name in error:
            return explanation
    advice = (
        f"{error}. Check WORKCELL_TEMPORAL_ADDRESS, WORKCELL_TEMPORAL_NAMESPACE and "
        "WORKCELL_TEMPORAL_TLS."
    )
    if has_tls:  # servers and proxies refuse a client's certificate in many ways
        advice += (
            " If it wants a client's certificate, give one that it accepts in "
            "WORKCELL_TEMPORAL_TLS_CERT and WORKCELL_TEMPORAL_TLS_KEY."
        )
    return advice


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
