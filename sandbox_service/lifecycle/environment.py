"""The variables that every command of a sandbox starts with, before those of its spec."""

import math

from sandbox_service.drivers.base import ImageInfo
from sandbox_service.guest import layout
from workcell.sandbox import v1 as pb

_DEFAULTS = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
}
_NO_PROMPTS = {"PAGER": "cat", "GIT_PAGER": "cat", "GIT_TERMINAL_PROMPT": "0"}
# For programs that size their pools by the host's cores, and not by the cgroup's quota. Pinning a
# sandbox to cores would tell them too, but would leave it waiting while other cores are idle.
_CPU_COUNTS = (
    "OMP_NUM_THREADS",  # nproc, OpenMP and BLAS
    "GOMAXPROCS",
    "PYTHON_CPU_COUNT",
    "PYTEST_XDIST_AUTO_NUM_WORKERS",
)


def base_environment(image: ImageInfo, spec: pb.SandboxSpec) -> dict[str, str]:
    cpus = dict.fromkeys(_CPU_COUNTS, str(math.ceil(spec.limits.cpus)))
    env = _DEFAULTS | cpus | image.env | _NO_PROMPTS | {"HOME": layout.HOME}
    # Where pip puts scripts when it may not write to the system's folders.
    if (scripts := f"{env['HOME']}/.local/bin") not in env["PATH"].split(":"):
        env["PATH"] = f"{scripts}:{env['PATH']}"
    return env
