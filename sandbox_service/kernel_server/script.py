"""The kernel server as one script for `python -`, which works on a full disk too."""

import inspect

from sandbox_service.kernel_server import cell, contexts, execution, kernel, server

# Each imports only those before it.
_SOURCES = {
    module.__name__: inspect.getsource(module)
    for module in (cell, execution, kernel, contexts, server)
}

SCRIPT = f"""
import sys, types
for name, source in {_SOURCES!r}.items():
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), module.__dict__)
module.main(*sys.argv[1:])
""".encode()
