"""The sandbox type `workcell` for Inspect AI. It needs the extra `inspect`.

Inspect imports this package through an entry point. See docs/guides/inspect.md.
"""

from workcell.inspect.config import WorkcellConfig
from workcell.inspect.environment import WorkcellSandboxEnvironment

__all__ = ["WorkcellConfig", "WorkcellSandboxEnvironment"]
