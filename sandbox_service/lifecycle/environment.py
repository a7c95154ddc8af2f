"""The variables that every command of a sandbox starts with, before those of its spec."""

import math
import re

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
# These outrank the PATH, and an image may point them at its own version.
_TOOLCHAIN_VARIABLES = {
    "openjdk": {"JAVA_HOME": f"{layout.TOOLCHAINS}/lib/jvm"},
    "go": {"GOROOT": ""},
}


def base_environment(image: ImageInfo, spec: pb.SandboxSpec, home: str) -> dict[str, str]:
    cpus = dict.fromkeys(_CPU_COUNTS, str(math.ceil(spec.limits.cpus)))
    env = _DEFAULTS | cpus | image.env | _NO_PROMPTS | {"HOME": home}
    # The first is where pip puts scripts when it may not write to the system's folders.
    first = [f"{home}/.local/bin", *[f"{layout.TOOLCHAINS}/bin"] * bool(spec.toolchains)]
    env["PATH"] = ":".join(dict.fromkeys([*first, *env["PATH"].split(":")]))
    for toolchain in spec.toolchains:
        env |= _TOOLCHAIN_VARIABLES.get(re.split("[<>=!~]", toolchain)[0], {})
    return env
