"""Calls a function of one of the `programs`, in a sandbox."""

import inspect
import json
import sys
from collections.abc import Callable
from functools import cache
from typing import ParamSpec, TypeVar, get_type_hints

from pydantic import TypeAdapter, ValidationError

from agent_service.workspace.provision import DEFAULT_COMMAND_LIMIT
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.toolbox import PYTHON
from workcell._server.offloading import offload
from workcell.errors import FailedPreconditionError
from workcell.sandbox import v1 as sandbox_pb

P = ParamSpec("P")
T = TypeVar("T")

MAX_REPLY_BYTES = 4 * 1024 * 1024
QUOTED_BYTES = 300
_MAIN = """
import json, sys
json.dump(globals()[sys.argv[1]](*json.load(sys.stdin)), sys.stdout)
"""


async def call(
    sandbox: SandboxHandle, key: str, function: Callable[P, T], *args: P.args, **_: P.kwargs
) -> T:
    """It runs once for each key, and a repeat gives the same answer."""
    source, returns = await offload(_inspect, function)
    request = sandbox_pb.ExecRequest(
        exec_id=f"cache-{key}",
        argv=[*PYTHON, "-X", "utf8", "-c", source + _MAIN, function.__name__],
        stdin=json.dumps(args).encode(),
        timeout=DEFAULT_COMMAND_LIMIT,
        max_output_bytes=MAX_REPLY_BYTES,
    )
    ran = await sandbox.capture(request)
    try:
        return await offload(returns.validate_json, ran.stdout)
    except ValidationError:
        said = ran.stderr[-QUOTED_BYTES:].decode(errors="replace").strip().rpartition("\n")[2]
        raise FailedPreconditionError(
            "FILES_UNREADABLE", f"The sandbox's files can't be examined ({said or ran.exit.code})."
        ) from None


@cache
def _inspect(function: Callable[..., T]) -> tuple[str, TypeAdapter[T]]:
    source = inspect.getsource(sys.modules[function.__module__])
    return source, TypeAdapter(get_type_hints(function)["return"])
