"""The one place that hears of every limit hit."""

import structlog

from sandbox_service.metrics import LIMIT_HITS

LIMIT_REASONS = frozenset(
    {
        *("TIMEOUT", "OUT_OF_MEMORY", "PROCESS_LIMIT", "DISK_LIMIT", "CPU_LIMIT"),
        *("OUTPUT_LIMIT", "TOO_MANY_SANDBOXES", "HOST_DISK_LOW"),
        *("HOST_MEMORY_LOW", "TENANT_SANDBOX_MEMORY_BYTES"),
    }
)

log = structlog.get_logger()


def note_hit(sandbox_id: str, reason: str) -> None:
    """Takes any exit or error reason, and ignores those that are not limits."""
    if reason in LIMIT_REASONS:
        log.info("limit_hit", sandbox_id=sandbox_id, limit=reason)
        LIMIT_HITS.labels(reason).inc()
