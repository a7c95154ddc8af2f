"""The operator's settings for the sandbox service. docs/reference/settings.md describes them."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, Json, NonNegativeInt, PositiveFloat, PositiveInt

from sandbox_service.egress.settings import EgressSettings

MIB = 1 << 20
GIB = 1 << 30
DAY_SECONDS = 24 * 3600
DEFAULT_BASE_IMAGE = "debian:bookworm-slim"


class SandboxSettings(EgressSettings):
    driver: Literal["docker", "kubernetes"] = "docker"
    sandbox_image: str | None = None
    base_image: str = Field(DEFAULT_BASE_IMAGE, min_length=1)
    conda_channel: str = Field("conda-forge", min_length=1)
    toolbox_image: str | None = None
    runtime: str | None = None
    sandbox_tls_client_ca: Path | None = None
    sandbox_metrics_address: str | None = None

    kubernetes_namespace: str | None = Field(None, pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")
    kubernetes_network: Literal["policy", "cut"] = "policy"
    kubernetes_pull_policy: Literal["IfNotPresent", "Always", "Never"] = "IfNotPresent"
    kubernetes_pull_secrets: list[str] = []  # noqa: RUF012
    kubernetes_node_selector: Json[dict[str, str]] | None = None
    kubernetes_tolerations: Json[list[dict[str, Any]]] | None = None
    kubernetes_request_share: float = Field(0.25, gt=0, le=1)
    kubernetes_start_timeout_seconds: float = Field(300, gt=0, le=DAY_SECONDS)

    operator_images: list[str] = ["*"]  # noqa: RUF012 (pydantic copies defaults)
    tenant_images: list[str] = []  # noqa: RUF012
    allow_root: bool = False
    allow_writable_root: bool = False

    max_memory_bytes: PositiveInt = 16 * GIB
    max_cpus: PositiveFloat = 8
    max_processes: PositiveInt = 4096
    max_disk_bytes: PositiveInt = 32 * GIB
    max_output_bytes: int = Field(256 * MIB, gt=0, le=2 * GIB)
    max_timeout_seconds: PositiveFloat = DAY_SECONDS
    max_ttl_seconds: PositiveFloat = 7 * DAY_SECONDS
    paused_ttl_seconds: float = Field(7 * DAY_SECONDS, gt=0, le=3650 * DAY_SECONDS)
    max_checkpoint_ttl_seconds: float = Field(30 * DAY_SECONDS, gt=0, le=3650 * DAY_SECONDS)
    checkpoint_dir: Path | None = None
    checkpoint_overlays: bool = True
    install_timeout_seconds: PositiveFloat = 15 * 60
    install_disk_bytes: int = Field(8 * GIB, ge=MIB)
    host_reserve_bytes: NonNegativeInt = 2 * GIB
    total_memory_bytes: PositiveInt | None = None

    preview_address: str | None = None
    preview_url: str | None = None
    preview_shared_site: bool = False
    max_preview_seconds: float = Field(DAY_SECONDS, gt=0, le=365 * DAY_SECONDS)

    max_sandboxes: PositiveInt = 128
    sandbox_wait_seconds: float = Field(5, ge=0)
    # None is two sandboxes a pool, or none for an ephemeral instance.
    pool_size: NonNegativeInt | None = None
    pool_specs: Json[list[dict[str, Any]]] | None = None
