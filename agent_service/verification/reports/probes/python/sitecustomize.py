"""Starts the probes in a project's Python. Every version of Python must be able to parse it."""

import os
import sys

_HERE = os.path.dirname(__file__)
_PROBES = os.path.dirname(_HERE)
_NAME = "_workcell_probes"

if (
    sys.version_info >= (3, 7)
    and os.environ.get("WORKCELL_PROBES") == os.path.dirname(_PROBES)
    and _NAME not in sys.modules
):
    sys.modules[_NAME] = type(sys)(_NAME)
    sys.modules[_NAME].__path__ = [_PROBES]
    __import__(_NAME + ".hooks")

if __name__ == "sitecustomize":  # It hides the project's or the system's own, which runs next.
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    _this = sys.modules.pop(__name__)
    __import__(__name__)  # `site` ignores the error that says there is none.
