"""Fills in a spec's defaults, and checks it against the operator's ceilings and image policy."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from google.protobuf.duration_pb2 import Duration

from sandbox_service.egress.rules import host_patterns
from sandbox_service.lifecycle.labels import check_labels
from sandbox_service.lifecycle.recipes import check_names
from sandbox_service.settings import GIB, MIB, SandboxSettings
from workcell._server.auth import Caller
from workcell._server.credentials import parse_credentials
from workcell._server.masking import MASK, mask_well_known_keys
from workcell._server.workdir import check_workdir, workdir_of
from workcell.errors import InvalidArgumentError, PermissionDeniedError
from workcell.sandbox import v1 as pb

DEFAULT_TTL_SECONDS = 30 * 60
MIN_TTL_SECONDS = 1
# Linux refuses a longer variable or argument.
MAX_STRING_BYTES = 128 * 1024 - 1
MAX_ENV_BYTES = 256 * 1024
# Each limit's default, the least that a guest can work with, and the setting that caps it.
_LIMITS: dict[str, tuple[float, float, str]] = {
    "memory_bytes": (2 * GIB, 32 * MIB, "max_memory_bytes"),
    "cpus": (1, 0.05, "max_cpus"),
    "processes": (1024, 8, "max_processes"),
    "disk_bytes": (4 * GIB, MIB, "max_disk_bytes"),
}
_SECRET_NAME = re.compile(
    r"key|token|secret|pass|.pwd|auth(?!or(?!iz))|credential|cookie|private|(^|_)pat($|_)",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(r"PRIVATE KEY|(password|pwd|secret|token|key)\"? ?[=:]", re.IGNORECASE)


def complete(asked: pb.SandboxSpec, settings: SandboxSettings) -> pb.SandboxSpec:
    """Leaves the image empty if it is: the default one may have to be built."""
    spec = pb.SandboxSpec()
    spec.CopyFrom(asked)
    spec.DiscardUnknownFields()
    check_env(spec.env)
    check_workdir(spec)
    check_names(spec)
    check_labels(spec.labels)
    host_patterns(spec.allowed_hosts)
    parse_credentials(spec.credentials)
    for name, (default, least, ceiling) in _LIMITS.items():
        value = bounded(f"limits.{name}", getattr(spec.limits, name), default, settings, ceiling)
        if value < least:
            raise InvalidArgumentError("BAD_LIMIT", f"limits.{name} must be at least {least}.")
        setattr(spec.limits, name, value)
    most = settings.egress_bytes_per_second
    spec.limits.network_bytes_per_second = min(spec.limits.network_bytes_per_second or most, most)
    ttl = bounded("ttl", seconds(spec.ttl), DEFAULT_TTL_SECONDS, settings, "max_ttl_seconds")
    spec.ttl.FromNanoseconds(round(max(ttl, MIN_TTL_SECONDS) * 1e9))
    check_privileges(spec, settings)
    return spec


def check_privileges(spec: pb.SandboxSpec, settings: SandboxSettings) -> None:
    for field, setting in (("run_as_root", "allow_root"), ("writable_root", "allow_writable_root")):
        if getattr(spec, field) and not getattr(settings, setting):
            raise PermissionDeniedError(
                "NOT_ALLOWED", f"{field} needs the operator to set {settings.variable(setting)}=1."
            )


def inheritable(spec: pb.SandboxSpec) -> pb.SandboxSpec:
    """What its files belong with. It has nothing that gives access, and no secret."""
    return pb.SandboxSpec(
        image=spec.image,
        packages=spec.packages,
        toolchains=spec.toolchains,
        workdir=spec.workdir,
        run_as_root=spec.run_as_root,
        writable_root=spec.writable_root,
        limits=spec.limits,
    )


def inherit(asked: pb.SandboxSpec, origin: pb.SandboxSpec) -> pb.SandboxSpec:
    """A fork's spec: the origin's inheritable fields, under all that was asked for."""
    spec = inheritable(origin)
    for name in ("packages", "toolchains"):
        if getattr(asked, name):  # A merge would add them to the origin's.
            del getattr(spec, name)[:]
    spec.MergeFrom(asked)
    return spec


def check_fit(asked: pb.SandboxSpec, origin: pb.SandboxSpec, size_bytes: int) -> None:
    """Whether a checkpoint's files would be at home in the fork."""
    fork = inherit(asked, origin)
    for name, is_same in {
        "image": fork.image == origin.image,
        "packages": {*fork.packages} == {*origin.packages},
        "toolchains": {*fork.toolchains} == {*origin.toolchains},
        "workdir": workdir_of(fork) == workdir_of(origin),
        "run_as_root": fork.run_as_root == origin.run_as_root,
        "writable_root": fork.writable_root == origin.writable_root,
    }.items():
        if not is_same:
            message = f"The checkpoint was made with another {name}. Leave {name} unset."
            raise InvalidArgumentError("CHECKPOINT_MISMATCH", message)
    if fork.limits.disk_bytes < min(size_bytes, origin.limits.disk_bytes):
        message = f"limits.disk_bytes is below the checkpoint's {size_bytes:,} bytes. Raise it."
        raise InvalidArgumentError("CHECKPOINT_MISMATCH", message)


def mask_secrets(spec: pb.SandboxSpec) -> None:
    """For a copy that a caller is shown."""
    for credential in spec.credentials:
        credential.value = MASK
    for name, value in list(spec.env.items()):
        is_secret = value and (_SECRET_NAME.search(name) or _SECRET_TEXT.search(value))
        spec.env[name] = MASK if is_secret else mask_well_known_keys(value)


def check_image(spec: pb.SandboxSpec, caller: Caller, settings: SandboxSettings) -> None:
    """For any image but the default one, which everyone may use."""
    setting = "operator_images" if caller.is_operator else "tenant_images"
    image, patterns = spec.image, getattr(settings, setting)
    if not any(fnmatchcase(image, pattern) for pattern in patterns):
        raise PermissionDeniedError(
            "IMAGE_NOT_ALLOWED",
            f"The image {image[:200]!r} is not allowed. Leave the image unset for the default "
            f"one, or have the operator add it to {settings.variable(setting)}.",
        )
    # The image's own package manager runs as root, and a wildcard may admit one of the tenant's.
    if spec.packages and not (caller.is_operator or settings.allow_root or image in patterns):
        raise PermissionDeniedError(
            "NOT_ALLOWED",
            f"To add packages to {image[:200]!r}, have the operator list it by its exact name in "
            f"{settings.variable(setting)}.",
        )


def bounded(
    field: str, value: float, default: float, settings: SandboxSettings, ceiling: str
) -> float:
    """A default gives way to a lower ceiling, but a value that was asked for is never cut."""
    most: float = getattr(settings, ceiling)
    if not value >= 0:  # NaN too
        raise InvalidArgumentError("BAD_LIMIT", f"{field} must be a positive number.")
    if value > most:
        raise InvalidArgumentError(
            "ABOVE_CEILING",
            f"{field} is above the ceiling of {most:.15g}. Ask for less, or have the operator "
            f"raise {settings.variable(ceiling)}.",
        )
    return value or min(default, most)


def seconds(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9


def check_env(env: Mapping[str, str]) -> None:
    total = 0
    for name, value in env.items():
        entry = f"{name}={value}".encode()
        total += len(entry)
        if not name or "=" in name or b"\0" in entry:
            raise InvalidArgumentError(
                "BAD_ENV", f"The variable {name[:100]!r} needs a name without `=`, and no NUL."
            )
        if len(entry) > MAX_STRING_BYTES or total > MAX_ENV_BYTES:
            raise InvalidArgumentError(
                "BAD_ENV", "env takes 128 KiB a variable and 256 KiB in all. Put more in a file."
            )
