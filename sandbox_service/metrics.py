"""The sandbox service's metrics, and the port that serves them."""

from prometheus_client import Counter, Gauge, start_http_server

from workcell._common.channels import is_local
from workcell._server.logs import log
from workcell.errors import ConfigurationError, ResourceExhaustedError

SANDBOXES = Gauge("workcell_sandboxes", "Sandboxes that callers have, or are waiting for.")
MAX_SANDBOXES = Gauge("workcell_max_sandboxes", "How many sandboxes may run at once.")
SECONDS = Counter("workcell_sandbox_seconds", "How long callers' sandboxes have run.")
PAUSED = Gauge("workcell_paused_sandboxes", "Sandboxes that have only their files.")
POOL_READY = Gauge("workcell_pool_ready", "Started sandboxes that wait in the pools.")
POOL_CLAIMS = Counter("workcell_pool_claims", "Whether a pool had the sandbox.", ["outcome"])
LIMIT_HITS = Counter("workcell_sandbox_limit_hits", "Limits that sandboxes hit.", ["limit"])

LIMIT_REASONS = frozenset(
    {
        *("TIMEOUT", "OUT_OF_MEMORY", "PROCESS_LIMIT", "DISK_LIMIT", "CPU_LIMIT"),
        *("OUTPUT_LIMIT", "TOO_MANY_SANDBOXES", "HOST_DISK_LOW"),
        *("HOST_MEMORY_LOW", "TENANT_SANDBOX_MEMORY_BYTES"),
    }
)


def serve_metrics(address: str, *, plaintext: bool) -> None:
    """Its thread ends with the process."""
    if not (plaintext or is_local(address)):
        raise ConfigurationError(
            "WORKCELL_SANDBOX_METRICS_ADDRESS is served with no TLS and no token. Use a loopback "
            "address, or pass --plaintext on a network that you trust."
        )
    for reason in LIMIT_REASONS:  # an alert sees no increase in a series that begins at 1
        LIMIT_HITS.labels(reason)
    host, _, port = address.rpartition(":")
    try:
        server, _ = start_http_server(int(port), host.strip("[]"))
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigurationError(
            f"Can't serve metrics on {address}: {error}. Set WORKCELL_SANDBOX_METRICS_ADDRESS to "
            "a free HOST:PORT."
        ) from None
    log.info("serving_metrics", host=host, port=server.server_port)


def host_disk_low() -> ResourceExhaustedError:
    """Counts the refusal, and gives it."""
    note_limit_hit("", "HOST_DISK_LOW")
    return ResourceExhaustedError(
        "HOST_DISK_LOW",
        "The host's disk is down to its reserve, or this tenant has its share. Free "
        "some space, or have the operator lower WORKCELL_HOST_RESERVE_BYTES.",
    )


def note_limit_hit(sandbox_id: str, reason: str) -> None:
    """Takes any exit or error reason, and ignores those that are not limits."""
    if reason in LIMIT_REASONS:
        log.info("limit_hit", sandbox_id=sandbox_id, limit=reason)
        LIMIT_HITS.labels(reason).inc()
