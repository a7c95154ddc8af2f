"""`main.py MODULE ARGUMENT...` runs a module of this package, on the toolbox's Python."""

import importlib
import os
import sys

# The Python that the sandbox service mounts in every sandbox, whatever its image.
_TOOLBOX = "/.workcell/toolbox/ready"
_PYTHON = (
    *(f"{_TOOLBOX}/ld.so", "--library-path", f"{_TOOLBOX}/lib", f"{_TOOLBOX}/bin/python3"),
    *("-I", "-S", "-B"),
)


def command_for(module: str, probes: str = os.path.dirname(__file__)) -> list[str]:
    return [*_PYTHON, f"{probes}/main.py", module]


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
    sys.exit(importlib.import_module(f"probes.{sys.argv[1]}").main(*sys.argv[2:]))
