"""The Python that the sandbox service mounts in every sandbox, whatever its image."""

import os

_TOOLBOX = "/.workcell/toolbox/ready"
_PYTHON = (
    *(f"{_TOOLBOX}/ld.so", "--library-path", f"{_TOOLBOX}/lib", f"{_TOOLBOX}/bin/python3"),
    *("-I", "-S", "-B"),
)


def command_for(module: str, probes: str = os.path.dirname(__file__)) -> list[str]:
    return [*_PYTHON, f"{probes}/main.py", module]
