"""A scripted stand-in for OpenRouter, for tests of Workcell and of backends that use it."""

from workcell.testing.script import is_summary_request
from workcell.testing.server import ScriptedModel

__all__ = ["ScriptedModel", "is_summary_request"]
