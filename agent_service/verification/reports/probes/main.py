"""`main.py MODULE ARGUMENT...` runs a module of this package, on the toolbox's Python."""

import importlib
import os
import sys

if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
    sys.exit(importlib.import_module(f"probes.{sys.argv[1]}").main(*sys.argv[2:]))
