"""What every driver has to know about container runtimes."""

from dataclasses import dataclass

from sandbox_service.guest.layout import SPARE_PROCESSES
from sandbox_service.settings import MIB
from workcell.errors import FailedPreconditionError
from workcell.sandbox import v1 as pb

# For gVisor itself, the guest, and what a command can take before the guest next looks.
_GVISOR_BYTES, _GVISOR_BYTES_PER_PROCESS = 160 * MIB, 384 << 10
# A process takes two of the host's, and a third while it waits for a file.
_GVISOR_TASKS, _GVISOR_TASKS_PER_PROCESS = 256, 3


@dataclass(frozen=True)
class HostLimits:
    memory_bytes: int
    processes: int


def names_gvisor(runtime: str | None) -> bool:
    """Such as `runsc`, `io.containerd.runsc.v1` or the RuntimeClass `gvisor`."""
    return any(word in (runtime or "").lower() for word in ("runsc", "gvisor"))


def host_limits(limits: pb.Limits, is_gvisor: bool) -> HostLimits:
    """gVisor dies of the host's limits, so there they only back up those that the guest keeps."""
    if not is_gvisor:
        return HostLimits(limits.memory_bytes, limits.processes)
    return HostLimits(
        limits.memory_bytes + _GVISOR_BYTES + _GVISOR_BYTES_PER_PROCESS * limits.processes,
        _GVISOR_TASKS + _GVISOR_TASKS_PER_PROCESS * (limits.processes + SPARE_PROCESSES),
    )


def wrong_runtime(asked: str, found: str) -> FailedPreconditionError:
    message = (
        f"WORKCELL_RUNTIME is {asked!r}, but this sandbox would run on {found}, so it is refused. "
        "Have the operator set that runtime up, or change the setting."
    )
    return FailedPreconditionError("RUNTIME_NOT_IN_USE", message)
